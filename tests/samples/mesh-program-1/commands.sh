#!/bin/sh
# Compiles and runs with the vendor's SDK. Without it: tcompiler emulate FOLDER
set -e
cd "$(dirname "$0")"
cslc layout.csl $(cat cslc.flags)
cs_python run.py --name out "$@"
