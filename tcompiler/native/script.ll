; Runs one leg of a script. See script.py. @run.job is linked in from pool.ll.
;
; The argument is the items of a Python tuple: the leg, the pool's board, the arena, and then the
; caller's objects. A leg is its counts of bases, words and jobs, a place in the arena, and then:
;   for each base  the item whose data it is, and if not negative, the place in the arena that
;                  stands in for data that does not start a cache line
;   for each word  a number, and the base to add to it; base 0 is zero
; The sums go to that place. They are the jobs, and then the jobs' frames. A job is the pool's six
; words, and an address: it is skipped if that starts a cache line. With no function, it zeroes its
; first frame.
define internal ptr @data(ptr %items, i64 %item) alwaysinline {
  %object.slot = getelementptr ptr, ptr %items, i64 %item
  %object = load ptr, ptr %object.slot
  %data.slot = getelementptr i8, ptr %object, i64 DATA_FIELD
  %data = load ptr, ptr %data.slot
  ret ptr %data
}

define internal i64 @word(ptr %words, i64 %at) alwaysinline {
  %slot = getelementptr i64, ptr %words, i64 %at
  %word = load i64, ptr %slot
  ret i64 %word
}

define internal void @set(ptr %words, i64 %at, i64 %word) alwaysinline {
  %slot = getelementptr i64, ptr %words, i64 %at
  store i64 %word, ptr %slot
  ret void
}

define internal i1 @starts.line(i64 %address) alwaysinline {
  %within = urem i64 %address, CACHE_LINE
  %starts = icmp eq i64 %within, 0
  ret i1 %starts
}

define internal void @run(ptr %job, ptr %board) {
entry:
  %function = call i64 @word(ptr %job, i64 0)
  %zeroes = icmp eq i64 %function, 0
  br i1 %zeroes, label %zero, label %call

zero:
  %first.word = call i64 @word(ptr %job, i64 1)
  %first = inttoptr i64 %first.word to ptr
  %bytes = call i64 @word(ptr %job, i64 2)
  call void @llvm.memset.p0.i64(ptr %first, i8 0, i64 %bytes, i1 false)
  ret void

call:
  call void @run.job(ptr %job, ptr %board)
  ret void
}

define void @SYMBOL(ptr %items) nounwind {
entry:
  %leg = call ptr @data(ptr %items, i64 0)
  %board = call ptr @data(ptr %items, i64 1)
  %arena = call ptr @data(ptr %items, i64 2)
  %arena.word = ptrtoint ptr %arena to i64
  %base.count = call i64 @word(ptr %leg, i64 0)
  %word.count = call i64 @word(ptr %leg, i64 1)
  %job.count = call i64 @word(ptr %leg, i64 2)
  %place = call i64 @word(ptr %leg, i64 3)
  %sums = getelementptr i8, ptr %arena, i64 %place
  %sources = getelementptr i64, ptr %leg, i64 4
  %terms = getelementptr [2 x i64], ptr %sources, i64 %base.count
  %base.room = add i64 %base.count, 1
  %bases = alloca i64, i64 %base.room
  store i64 0, ptr %bases
  br label %find

find:
  %base = phi i64 [0, %entry], [%base.next, %find]
  %source = getelementptr [2 x i64], ptr %sources, i64 %base
  %item = call i64 @word(ptr %source, i64 0)
  %spare = call i64 @word(ptr %source, i64 1)
  %data = call ptr @data(ptr %items, i64 %item)
  %data.word = ptrtoint ptr %data to i64
  %aligned = call i1 @starts.line(i64 %data.word)
  %any.place = icmp slt i64 %spare, 0
  %serves = or i1 %aligned, %any.place
  %stand.in = add i64 %arena.word, %spare
  %found = select i1 %serves, i64 %data.word, i64 %stand.in
  %base.next = add i64 %base, 1
  call void @set(ptr %bases, i64 %base.next, i64 %found)
  %more.bases = icmp slt i64 %base.next, %base.count
  br i1 %more.bases, label %find, label %fill

fill:
  %at = phi i64 [0, %find], [%at.next, %fill]
  %term = getelementptr [2 x i64], ptr %terms, i64 %at
  %number = call i64 @word(ptr %term, i64 0)
  %which = call i64 @word(ptr %term, i64 1)
  %added = call i64 @word(ptr %bases, i64 %which)
  %sum = add i64 %number, %added
  call void @set(ptr %sums, i64 %at, i64 %sum)
  %at.next = add i64 %at, 1
  %more.words = icmp slt i64 %at.next, %word.count
  br i1 %more.words, label %fill, label %look

look:
  %turn = phi i64 [0, %fill], [%turn.next, %next]
  %job = getelementptr [7 x i64], ptr %sums, i64 %turn
  %unless = call i64 @word(ptr %job, i64 6)
  %needless = call i1 @starts.line(i64 %unless)
  br i1 %needless, label %next, label %work

work:
  call void @run(ptr %job, ptr %board)
  br label %next

next:
  %turn.next = add i64 %turn, 1
  %more.jobs = icmp slt i64 %turn.next, %job.count
  br i1 %more.jobs, label %look, label %exit

exit:
  ret void
}

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
