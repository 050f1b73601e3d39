; The inner loop of the thread pool, run by the caller and by every helper. See pool.py.
;
; frame[1]  the board: [0] tasks unclaimed  [1] tasks unfinished  [2] function  [3] last frame
;                      [4] bytes a frame    [5] threads wanted
;                      [6] the word of a task's frame that receives the number of its thread
; frame[2]  this thread's number; the caller is 0, and leaves as soon as the job is finished
; frame[3]  how many idle turns to spin before a helper leaves, or the caller yields its core
; frame[4]  how many tasks to publish first
;
; The caller cannot be interrupted here, as helpers may be writing to its buffers.
define void @SYMBOL(ptr %frame) nounwind {
entry:
  %board.slot = getelementptr i64, ptr %frame, i64 1
  %number.slot = getelementptr i64, ptr %frame, i64 2
  %patience.slot = getelementptr i64, ptr %frame, i64 3
  %unclaimed = load ptr, ptr %board.slot
  %number = load i64, ptr %number.slot
  %patience = load i64, ptr %patience.slot
  %unfinished = getelementptr i64, ptr %unclaimed, i64 1
  %function.slot = getelementptr i64, ptr %unclaimed, i64 2
  %last.slot = getelementptr i64, ptr %unclaimed, i64 3
  %step.slot = getelementptr i64, ptr %unclaimed, i64 4
  %threads.slot = getelementptr i64, ptr %unclaimed, i64 5
  %word.slot = getelementptr i64, ptr %unclaimed, i64 6
  %is.caller = icmp eq i64 %number, 0
  %new.slot = getelementptr i64, ptr %frame, i64 4
  %new = load i64, ptr %new.slot
  %unfinished.old = atomicrmw add ptr %unfinished, i64 %new acq_rel
  %unclaimed.old = atomicrmw add ptr %unclaimed, i64 %new acq_rel
  br label %look

look:
  %idle = phi i64 [0, %entry], [0, %claim], [0, %work], [%idle.next, %wait], [%idle, %yield]
  %left = load atomic i64, ptr %unclaimed acquire, align 8
  %threads = load atomic i64, ptr %threads.slot monotonic, align 8
  %any = icmp sgt i64 %left, 0
  %wanted = icmp slt i64 %number, %threads
  %may.claim = and i1 %any, %wanted
  br i1 %may.claim, label %claim, label %wait

claim:
  %ticket = sub i64 %left, 1
  %exchange = cmpxchg ptr %unclaimed, i64 %left, i64 %ticket acq_rel monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %work, label %look

; The job is read only now: it cannot be replaced while this task is unfinished.
work:
  %function = load ptr, ptr %function.slot
  %last = load ptr, ptr %last.slot
  %step = load i64, ptr %step.slot
  %distance = mul i64 %ticket, %step
  %back = sub i64 0, %distance
  %task = getelementptr i8, ptr %last, i64 %back
  %word = load i64, ptr %word.slot
  %told = getelementptr i64, ptr %task, i64 %word
  store i64 %number, ptr %told
  call void %function(ptr %task)
  %before = atomicrmw sub ptr %unfinished, i64 1 acq_rel
  br label %look

wait:
  %pending = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %pending, 0
  %served = and i1 %is.caller, %finished
  %idle.next = add i64 %idle, 1
  %bored = icmp sgt i64 %idle.next, %patience
  %leave = or i1 %served, %bored
  ; PAUSE
  br i1 %leave, label %stop, label %look

stop:
  %waiting = xor i1 %is.caller, %served
  br i1 %waiting, label %yield, label %exit

yield:
  %yielded = call i32 @sched_yield()
  br label %look

exit:
  ret void
}

declare i32 @sched_yield()
