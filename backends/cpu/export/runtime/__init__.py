"""What every exported plan is linked with. Python never runs these functions: `words` translates
them. Their names are all different, as they end in one module.
"""
