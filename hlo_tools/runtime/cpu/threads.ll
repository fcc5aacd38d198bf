; The thread pool. A job is `tasks` calls of one function. Each thread has its own share of the task numbers, so that
; from one job to the next it tends to meet the same data, and it steals tasks from the others once its own are done.
;
; The job's fields are read only by a thread that has claimed a task and not yet reported it done. The job cannot
; end before that, so the caller never has to wait for a worker that is slow to wake.

%Line = type { i64, [15 x i64] }  ; a word with a pair of cache lines to itself
%Job = type { ptr, ptr, i64, ptr, i64, ptr, [10 x i64] }  ; the arguments of pool_run, from the function on
%Pool = type {
  %Line,       ; 0: how many threads there are, the caller among them
  %Line,       ; 1: 1 while a caller has the pool
  %Line,       ; 2: how many jobs there have been
  %Line,       ; 3: how many workers are asleep
  %Line,       ; 4: how many tasks of the job are done
  %Line,       ; 5: how many workers have started
  %Line,       ; 6: room for a pthread_mutex_t
  %Line,       ; 7: room for a pthread_cond_t
  %Job,        ; 8
  [0 x %Line]  ; 9: for each thread, how many tasks of its share are unclaimed
}

define ptr @pool_create(i64 %threads) nounwind {
entry:
  %handle = alloca [4 x i64]
  %end = getelementptr %Pool, ptr null, i64 0, i32 9, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  %pool = call ptr @aligned_alloc(i64 128, i64 %bytes)
  call ptr @memset(ptr %pool, i32 0, i64 %bytes)
  store i64 %threads, ptr %pool
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %wakeup = getelementptr %Pool, ptr %pool, i64 0, i32 7
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %wakeup, ptr null)
  br label %test
test:
  %thread = phi i64 [1, %entry], [%next, %start]
  %more = icmp slt i64 %thread, %threads
  br i1 %more, label %start, label %done
start:  ; if a thread cannot be made, the others do its share
  call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %pool)
  %next = add i64 %thread, 1
  br label %test
done:
  ret ptr %pool
}

; Call function(buffers, task, scratch) for each task, and return when all are done. Each thread has `stride` bytes of
; the scratch memory, whose first word is 0 at its first task, unless that is task 0.
; Once the word at `stop` is not 0, the tasks that are left count as done.
define void @pool_run(ptr %pool, ptr %function, ptr %buffers, i64 %tasks, ptr %scratch, i64 %stride, ptr %stop) nounwind {
entry:
  %serial = icmp eq ptr %pool, null
  br i1 %serial, label %alone, label %take
take:
  %owner = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %taken = atomicrmw xchg ptr %owner, i64 1 acquire
  %busy = icmp ne i64 %taken, 0
  br i1 %busy, label %alone, label %post
alone:  ; there are no workers, or another run has them
  %task = phi i64 [0, %entry], [0, %take], [%task.next, %alone]
  call void @run_task(ptr %function, ptr %buffers, i64 %task, ptr %scratch, ptr %stop)
  %task.next = add i64 %task, 1
  %task.more = icmp slt i64 %task.next, %tasks
  br i1 %task.more, label %alone, label %return
post:
  %job = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %job.1 = getelementptr %Job, ptr %job, i64 0, i32 1
  %job.2 = getelementptr %Job, ptr %job, i64 0, i32 2
  %job.3 = getelementptr %Job, ptr %job, i64 0, i32 3
  %job.4 = getelementptr %Job, ptr %job, i64 0, i32 4
  %job.5 = getelementptr %Job, ptr %job, i64 0, i32 5
  store ptr %function, ptr %job
  store ptr %buffers, ptr %job.1
  store i64 %tasks, ptr %job.2
  store ptr %scratch, ptr %job.3
  store i64 %stride, ptr %job.4
  store ptr %stop, ptr %job.5
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store atomic i64 0, ptr %done monotonic, align 8
  %threads = load i64, ptr %pool
  br label %deal
deal:
  %thread = phi i64 [0, %post], [%thread.next, %deal]
  %first = phi i64 [0, %post], [%limit, %deal]
  %limit = call i64 @share_end(i64 %thread, i64 %threads, i64 %tasks)
  %count = sub i64 %limit, %first
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %thread
  store atomic i64 %count, ptr %share release, align 8
  %thread.next = add i64 %thread, 1
  %thread.more = icmp slt i64 %thread.next, %threads
  br i1 %thread.more, label %deal, label %announce
announce:  ; a worker counts itself asleep and then looks at the jobs, so one of us sees what the other wrote
  %jobs = getelementptr %Pool, ptr %pool, i64 0, i32 2
  atomicrmw add ptr %jobs, i64 1 seq_cst
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %sleepers = load atomic i64, ptr %asleep seq_cst, align 8
  %any = icmp ne i64 %sleepers, 0
  br i1 %any, label %wake, label %help
wake:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %wakeup = getelementptr %Pool, ptr %pool, i64 0, i32 7
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %wakeup)
  br label %help
help:
  call void @work(ptr %pool, i64 0)
  br label %join
join:
  %spins = phi i64 [0, %help], [%spins.next, %wait]
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %release, label %wait
wait:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %join
release:
  store atomic i64 0, ptr %owner release, align 8
  br label %return
return:
  ret void
}

define internal void @run_task(ptr %function, ptr %buffers, i64 %task, ptr %scratch, ptr %stop) nounwind {
entry:
  %stopped = load atomic i64, ptr %stop monotonic, align 8
  %go = icmp eq i64 %stopped, 0
  br i1 %go, label %run, label %done
run:
  call void %function(ptr %buffers, i64 %task, ptr %scratch)
  br label %done
done:
  ret void
}

; The number after the last task of a thread's share. It rounds up, so that the caller has a share of any job.
define internal i64 @share_end(i64 %thread, i64 %threads, i64 %tasks) nounwind {
  %shares = add i64 %thread, 1
  %product = mul i64 %shares, %tasks
  %almost = sub i64 %threads, 1
  %padded = add i64 %product, %almost
  %end = udiv i64 %padded, %threads
  ret i64 %end
}

; Claim and run tasks, from our own share and then from each of the others, until none is left.
define internal void @work(ptr %pool, i64 %self) nounwind {
entry:
  %unused = alloca i64
  %threads = load i64, ptr %pool
  %job = getelementptr %Pool, ptr %pool, i64 0, i32 8
  br label %look
look:
  %thread = phi i64 [%self, %entry], [%thread, %run], [%neighbour, %move]
  %ran = phi i64 [0, %entry], [%ran.next, %run], [%ran, %move]
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 9, i64 %thread
  %seen = load atomic i64, ptr %share monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %claim, label %move
claim:
  %left = atomicrmw sub ptr %share, i64 1 acquire
  %claimed = icmp sgt i64 %left, 0
  br i1 %claimed, label %run, label %move
run:
  %fields = load { ptr, ptr, i64, ptr, i64, ptr }, ptr %job
  %function = extractvalue { ptr, ptr, i64, ptr, i64, ptr } %fields, 0
  %buffers = extractvalue { ptr, ptr, i64, ptr, i64, ptr } %fields, 1
  %tasks = extractvalue { ptr, ptr, i64, ptr, i64, ptr } %fields, 2
  %scratch = extractvalue { ptr, ptr, i64, ptr, i64, ptr } %fields, 3
  %stride = extractvalue { ptr, ptr, i64, ptr, i64, ptr } %fields, 4
  %stop = extractvalue { ptr, ptr, i64, ptr, i64, ptr } %fields, 5
  %end = call i64 @share_end(i64 %thread, i64 %threads, i64 %tasks)
  %task = sub i64 %end, %left
  %offset = mul i64 %self, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  %is.first = icmp eq i64 %ran, 0
  %has.scratch = icmp ne i64 %stride, 0
  %clears = and i1 %is.first, %has.scratch
  %word = select i1 %clears, ptr %own, ptr %unused
  store i64 0, ptr %word
  call void @run_task(ptr %function, ptr %buffers, i64 %task, ptr %own, ptr %stop)
  %ran.next = add i64 %ran, 1
  br label %look
move:
  %following = add i64 %thread, 1
  %wraps = icmp eq i64 %following, %threads
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %around = icmp eq i64 %neighbour, %self
  br i1 %around, label %report, label %look
report:
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 4
  atomicrmw add ptr %done, i64 %ran release
  ret void
}

; Wait for a job, spinning for about as long as waking would take a few times over, and then asleep.
define internal ptr @worker(ptr %pool) nounwind {
entry:
  %started = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %earlier = atomicrmw add ptr %started, i64 1 monotonic
  %self = add i64 %earlier, 1
  %jobs = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %asleep = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %wakeup = getelementptr %Pool, ptr %pool, i64 0, i32 7
  br label %look
look:
  %known = phi i64 [0, %entry], [%now, %help], [%known, %spin], [%known, %rise]
  %spins = phi i64 [0, %entry], [0, %help], [%spins.next, %spin], [0, %rise]
  %now = load atomic i64, ptr %jobs acquire, align 8
  %new = icmp ne i64 %now, %known
  br i1 %new, label %help, label %spin
help:
  call void @work(ptr %pool, i64 %self)
  br label %look
spin:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins.next, 8192
  br i1 %patient, label %look, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %asleep, i64 1 seq_cst
  %last = load atomic i64, ptr %jobs seq_cst, align 8
  %quiet = icmp eq i64 %last, %known
  br i1 %quiet, label %sleep, label %rise
sleep:
  call i32 @pthread_cond_wait(ptr %wakeup, ptr %mutex)
  br label %rise
rise:
  atomicrmw sub ptr %asleep, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
}

; One iteration of a spin-wait. Now and then it yields the core, which the thread that we wait for may need.
define internal void @relax(i64 %spins) nounwind {
entry:
  %low = and i64 %spins, 1023
  %offer = icmp eq i64 %low, 1023
  br i1 %offer, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret void
pause:
  call void @pause_hint()
  ret void
}

declare ptr @aligned_alloc(i64, i64)
declare ptr @memset(ptr, i32, i64)
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
