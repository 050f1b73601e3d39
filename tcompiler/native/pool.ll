; The native side of the thread pool, run by the caller and by every helper. See pool.py.
;
; A job is its function, first frame, bytes a frame, tasks, threads, and the word of a task's frame
; that receives the number of its thread.
%Job = type { ptr, ptr, i64, i64, i64, i64 }
; The board is the offer, the tasks unfinished, the job, and whether a caller has the board.
; The offer is the job's threads in its high half, and the tasks unclaimed in its low half. They
; share a word so that a helper that saw one job cannot claim from a later one of fewer threads.
%Board = type { i64, i64, %Job, i64 }

; The board is taken and given back here, where nothing can interrupt the caller.
define internal void @run.job(ptr %job.slot, ptr %board) {
entry:
  %job = load %Job, ptr %job.slot
  %function = extractvalue %Job %job, 0
  %first = extractvalue %Job %job, 1
  %step = extractvalue %Job %job, 2
  %tasks = extractvalue %Job %job, 3
  %threads = extractvalue %Job %job, 4
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %take, label %alone

take:
  %taken = getelementptr %Board, ptr %board, i64 0, i32 3
  %was = atomicrmw xchg ptr %taken, i64 1 acquire
  %ours = icmp eq i64 %was, 0
  br i1 %ours, label %share, label %alone

share:
  %unfinished = getelementptr %Board, ptr %board, i64 0, i32 1
  %posted = getelementptr %Board, ptr %board, i64 0, i32 2
  store %Job %job, ptr %posted
  store atomic i64 %tasks, ptr %unfinished monotonic, align 8
  %high = shl i64 %threads, 32
  %offer = or i64 %high, %tasks
  store atomic i64 %offer, ptr %board release, align 8
  call void @serve(ptr %board, i64 0)
  store atomic i64 0, ptr %taken release, align 8
  ret void

; One thread, or another caller has the helpers: this one does it all, to the same bits.
alone:
  %task = phi i64 [0, %entry], [0, %take], [%task.next, %alone]
  %distance = mul i64 %task, %step
  %frame = getelementptr i8, ptr %first, i64 %distance
  call void %function(ptr %frame)
  %task.next = add i64 %task, 1
  %more = icmp slt i64 %task.next, %tasks
  br i1 %more, label %alone, label %done

done:
  ret void
}

; Thread 0 is the caller, and leaves as soon as the job is finished. After so many idle turns a
; helper leaves, and the caller yields its core.
define internal void @serve(ptr %board, i64 %number) {
entry:
  %unfinished = getelementptr %Board, ptr %board, i64 0, i32 1
  %posted = getelementptr %Board, ptr %board, i64 0, i32 2
  %is.caller = icmp eq i64 %number, 0
  br label %look

look:
  %idle = phi i64 [0, %entry], [0, %claim], [0, %work], [%idle.next, %wait], [%idle, %yield]
  %offer = load atomic i64, ptr %board acquire, align 8
  %threads = lshr i64 %offer, 32
  %left = and i64 %offer, u0xFFFFFFFF
  %any = icmp sgt i64 %left, 0
  %wanted = icmp slt i64 %number, %threads
  %may.claim = and i1 %any, %wanted
  br i1 %may.claim, label %claim, label %wait

claim:
  %rest = sub i64 %offer, 1
  %exchange = cmpxchg ptr %board, i64 %offer, i64 %rest acq_rel monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %work, label %look

; The job is read only now: it cannot be replaced while this task is unfinished.
work:
  %job = load %Job, ptr %posted
  %function = extractvalue %Job %job, 0
  %first = extractvalue %Job %job, 1
  %step = extractvalue %Job %job, 2
  %tasks = extractvalue %Job %job, 3
  %word = extractvalue %Job %job, 5
  %task = sub i64 %tasks, %left
  %distance = mul i64 %task, %step
  %frame = getelementptr i8, ptr %first, i64 %distance
  %told = getelementptr i64, ptr %frame, i64 %word
  store i64 %number, ptr %told
  call void %function(ptr %frame)
  %before = atomicrmw sub ptr %unfinished, i64 1 acq_rel
  br label %look

wait:
  %pending = load atomic i64, ptr %unfinished acquire, align 8
  %finished = icmp eq i64 %pending, 0
  %served = and i1 %is.caller, %finished
  %idle.next = add i64 %idle, 1
  %bored = icmp sgt i64 %idle.next, SPINS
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

; The frame holds the board, the thread's number, and for thread 0 a job.
define void @SYMBOL(ptr %frame) nounwind {
entry:
  %board.slot = getelementptr i64, ptr %frame, i64 1
  %number.slot = getelementptr i64, ptr %frame, i64 2
  %job = getelementptr i64, ptr %frame, i64 3
  %board = load ptr, ptr %board.slot
  %number = load i64, ptr %number.slot
  %is.caller = icmp eq i64 %number, 0
  br i1 %is.caller, label %lead, label %help

lead:
  call void @run.job(ptr %job, ptr %board)
  ret void

help:
  call void @serve(ptr %board, i64 %number)
  ret void
}

declare i32 @sched_yield()
