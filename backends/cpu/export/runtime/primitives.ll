; What the runtime cannot say in words. primitives.py describes each function.

@statics = internal global [3 x i64] zeroinitializer

define i64 @tcompiler.statics() {
  ret i64 ptrtoint (ptr @statics to i64)
}

define i64 @tcompiler.load(i64 %address, i64 %index, i64 %bytes) alwaysinline {
  %offset = mul i64 %index, %bytes
  %sum = add i64 %address, %offset
  %at = inttoptr i64 %sum to ptr
  %is.four = icmp eq i64 %bytes, 4
  br i1 %is.four, label %four, label %other
other:
  switch i64 %bytes, label %eight [i64 1, label %one  i64 2, label %two]
one:
  %narrow.1 = load i8, ptr %at
  %wide.1 = zext i8 %narrow.1 to i64
  ret i64 %wide.1
two:
  %narrow.2 = load i16, ptr %at, align 1
  %wide.2 = zext i16 %narrow.2 to i64
  ret i64 %wide.2
four:
  %narrow.4 = load i32, ptr %at, align 1
  %wide.4 = zext i32 %narrow.4 to i64
  ret i64 %wide.4
eight:
  %wide.8 = load i64, ptr %at, align 1
  ret i64 %wide.8
}

define i64 @tcompiler.store(i64 %address, i64 %index, i64 %bytes, i64 %value) alwaysinline {
  %offset = mul i64 %index, %bytes
  %sum = add i64 %address, %offset
  %at = inttoptr i64 %sum to ptr
  %is.four = icmp eq i64 %bytes, 4
  br i1 %is.four, label %four, label %other
other:
  switch i64 %bytes, label %eight [i64 1, label %one  i64 2, label %two]
one:
  %narrow.1 = trunc i64 %value to i8
  store i8 %narrow.1, ptr %at
  ret i64 0
two:
  %narrow.2 = trunc i64 %value to i16
  store i16 %narrow.2, ptr %at, align 1
  ret i64 0
four:
  %narrow.4 = trunc i64 %value to i32
  store i32 %narrow.4, ptr %at, align 1
  ret i64 0
eight:
  store i64 %value, ptr %at, align 1
  ret i64 0
}

define i64 @tcompiler.move(i64 %target, i64 %source, i64 %bytes) {
  %to = inttoptr i64 %target to ptr
  %from = inttoptr i64 %source to ptr
  call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret i64 0
}

define i64 @tcompiler.zero(i64 %address, i64 %bytes) {
  %at = inttoptr i64 %address to ptr
  call void @llvm.memset.p0.i64(ptr %at, i8 0, i64 %bytes, i1 false)
  ret i64 0
}

define i64 @tcompiler.min(i64 %a, i64 %b) alwaysinline {
  %least = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  ret i64 %least
}

define i64 @tcompiler.max(i64 %a, i64 %b) alwaysinline {
  %most = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  ret i64 %most
}

define i64 @tcompiler.times(i64 %a, i64 %b) {
  %wide.a = sext i64 %a to i128
  %wide.b = sext i64 %b to i128
  %product = mul i128 %wide.a, %wide.b
  %below = call i128 @llvm.smin.i128(i128 %product, i128 72057594037927936)
  %within = call i128 @llvm.smax.i128(i128 %below, i128 -72057594037927936)
  %narrow = trunc i128 %within to i64
  ret i64 %narrow
}

; The divisor is positive.
define i64 @tcompiler.floor_divide(i64 %a, i64 %b) {
  %sign = ashr i64 %a, 63
  %size = xor i64 %a, %sign
  %quotient = udiv i64 %size, %b
  %floor = xor i64 %quotient, %sign
  ret i64 %floor
}

; Neither is negative.
define i64 @tcompiler.remainder(i64 %a, i64 %b) alwaysinline {
  %rest = urem i64 %a, %b
  ret i64 %rest
}

define i64 @tcompiler.add_reals(i64 %a, i64 %b, i64 %bytes) alwaysinline {
  %double.a = bitcast i64 %a to double
  %double.b = bitcast i64 %b to double
  %floats.a = bitcast i64 %a to <2 x float>
  %floats.b = bitcast i64 %b to <2 x float>
  %is.double = icmp eq i64 %bytes, 8
  br i1 %is.double, label %doubles, label %floats
doubles:
  %double.sum = fadd double %double.a, %double.b
  %double.bits = bitcast double %double.sum to i64
  ret i64 %double.bits
floats:
  %floats.sum = fadd <2 x float> %floats.a, %floats.b
  %floats.bits = bitcast <2 x float> %floats.sum to i64
  ret i64 %floats.bits
}

define i64 @tcompiler.add_line(i64 %target, i64 %source, i64 %bytes) alwaysinline {
  %to = inttoptr i64 %target to ptr
  %from = inttoptr i64 %source to ptr
  %is.double = icmp eq i64 %bytes, 8
  br i1 %is.double, label %doubles, label %floats
doubles:
  %doubles.a = load <8 x double>, ptr %to, align 1
  %doubles.b = load <8 x double>, ptr %from, align 1
  %doubles.sum = fadd <8 x double> %doubles.a, %doubles.b
  store <8 x double> %doubles.sum, ptr %to, align 1
  ret i64 0
floats:
  %floats.a = load <16 x float>, ptr %to, align 1
  %floats.b = load <16 x float>, ptr %from, align 1
  %floats.sum = fadd <16 x float> %floats.a, %floats.b
  store <16 x float> %floats.sum, ptr %to, align 1
  ret i64 0
}

define i64 @tcompiler.scaled_root(i64 %scale, i64 %part, i64 %whole, i64 %degree) {
  %real.scale = sitofp i64 %scale to double
  %real.part = sitofp i64 %part to double
  %real.whole = sitofp i64 %whole to double
  %real.degree = sitofp i64 %degree to double
  %share = fdiv double %real.part, %real.whole
  %exponent = fdiv double 256.0, %real.degree
  %root = call double @llvm.pow.f64(double %share, double %exponent)
  %scaled = fmul double %real.scale, %root
  %raised = fadd double %scaled, 0.5
  %rounded = fptosi double %raised to i64
  ret i64 %rounded
}

define i64 @tcompiler.atomic_load(i64 %address) alwaysinline {
  %at = inttoptr i64 %address to ptr
  %value = load atomic i64, ptr %at acquire, align 8
  ret i64 %value
}

define i64 @tcompiler.atomic_store(i64 %address, i64 %value) alwaysinline {
  %at = inttoptr i64 %address to ptr
  store atomic i64 %value, ptr %at release, align 8
  ret i64 0
}

define i64 @tcompiler.replace_if(i64 %address, i64 %expected, i64 %new) alwaysinline {
  %at = inttoptr i64 %address to ptr
  %exchange = cmpxchg ptr %at, i64 %expected, i64 %new acq_rel acquire
  %done = extractvalue { i64, i1 } %exchange, 1
  %wide = zext i1 %done to i64
  ret i64 %wide
}

define i64 @tcompiler.exchange(i64 %address, i64 %new) alwaysinline {
  %at = inttoptr i64 %address to ptr
  %old = atomicrmw xchg ptr %at, i64 %new acq_rel
  ret i64 %old
}

define i64 @tcompiler.call(i64 %function, i64 %argument) alwaysinline {
  %code = inttoptr i64 %function to ptr
  call void %code(i64 %argument)
  ret i64 0
}

define i64 @tcompiler.serve_board(i64 %frame) {
  %at = inttoptr i64 %frame to ptr
  call void @tcompiler.pool(ptr %at)
  ret i64 0
}

define i64 @tcompiler.print_to(i64 %buffer, i64 %size, i64 %format, i64 %text, i64 %a, i64 %b) {
  %to = inttoptr i64 %buffer to ptr
  %how = inttoptr i64 %format to ptr
  %printed = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %to, i64 %size, ptr %how, i64 %text, i64 %a, i64 %b)
  ret i64 0
}

define i64 @tcompiler.malloc(i64 %bytes) {
  %at = call ptr @malloc(i64 %bytes)
  %address = ptrtoint ptr %at to i64
  ret i64 %address
}

define i64 @tcompiler.free(i64 %address) {
  %at = inttoptr i64 %address to ptr
  call void @free(ptr %at)
  ret i64 0
}

; The numbers below are Linux's: MADV_HUGEPAGE, _SC_PAGESIZE and _SC_PHYS_PAGES.
define i64 @tcompiler.prefer_huge_pages(i64 %address, i64 %bytes) {
  %advised = call i32 @madvise(i64 %address, i64 %bytes, i32 14)
  ret i64 0
}

define i64 @tcompiler.physical_bytes() {
  %page = call i64 @sysconf(i32 30)
  %pages = call i64 @sysconf(i32 85)
  %bytes = mul i64 %page, %pages
  ret i64 %bytes
}

define i64 @tcompiler.usable_cores() {
  %mask = alloca i1024, align 16
  store i1024 1, ptr %mask
  %failed = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %bits = load i1024, ptr %mask
  %count = call i1024 @llvm.ctpop.i1024(i1024 %bits)
  %cores = trunc i1024 %count to i64
  ret i64 %cores
}

define i64 @tcompiler.process_id() {
  %narrow = call i32 @getpid()
  %id = sext i32 %narrow to i64
  ret i64 %id
}

; Gives whether the thread started. It blocks every signal, which are the program's to handle.
define i64 @tcompiler.start_thread(i64 %function, i64 %argument) {
  %thread = alloca i64
  %all = alloca [16 x i64]
  %before = alloca [16 x i64]
  %filled = call i32 @sigfillset(ptr %all)
  %blocked = call i32 @pthread_sigmask(i32 2, ptr %all, ptr %before)
  %error = call i32 @pthread_create(ptr %thread, ptr null, i64 %function, i64 %argument)
  %restored = call i32 @pthread_sigmask(i32 2, ptr %before, ptr null)
  %started = icmp eq i32 %error, 0
  %wide = zext i1 %started to i64
  ret i64 %wide
}

; A bell is a mutex and a condition, with 64 bytes for each.
define i64 @tcompiler.new_bell(i64 %bell) {
  %condition = add i64 %bell, 64
  %first = call i32 @pthread_mutex_init(i64 %bell, ptr null)
  %second = call i32 @pthread_cond_init(i64 %condition, ptr null)
  ret i64 0
}

define i64 @tcompiler.lock(i64 %bell) {
  %error = call i32 @pthread_mutex_lock(i64 %bell)
  ret i64 0
}

define i64 @tcompiler.unlock(i64 %bell) {
  %error = call i32 @pthread_mutex_unlock(i64 %bell)
  ret i64 0
}

define i64 @tcompiler.wait_for(i64 %bell) {
  %condition = add i64 %bell, 64
  %error = call i32 @pthread_cond_wait(i64 %condition, i64 %bell)
  ret i64 0
}

define i64 @tcompiler.notify(i64 %bell) {
  %condition = add i64 %bell, 64
  %error = call i32 @pthread_cond_signal(i64 %condition)
  ret i64 0
}

declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i128 @llvm.smin.i128(i128, i128)
declare i128 @llvm.smax.i128(i128, i128)
declare i1024 @llvm.ctpop.i1024(i1024)
declare double @llvm.pow.f64(double, double)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @madvise(i64, i64, i32)
declare i64 @sysconf(i32)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @getpid()
declare i32 @sigfillset(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_create(ptr, ptr, i64, i64)
declare i32 @pthread_mutex_init(i64, ptr)
declare i32 @pthread_mutex_lock(i64)
declare i32 @pthread_mutex_unlock(i64)
declare i32 @pthread_cond_init(i64, ptr)
declare i32 @pthread_cond_wait(i64, i64)
declare i32 @pthread_cond_signal(i64)
