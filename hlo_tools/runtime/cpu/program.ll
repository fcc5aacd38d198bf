; Runs the steps of a program, as runtime/program.py defines them. It is the same for every module, so a module's
; compile time goes to its kernels alone.

%Step = type { i64, i64, i64, i64 }  ; action, slot, target, amount
%Binding = type { i64, i64 }         ; a slot, and the number of the argument or result whose address it gets
%Frame = type {
  ptr,  ; 0: the steps
  ptr,  ; 1: the table of addresses
  ptr,  ; 2: the bindings
  i64,  ; 3: how many there are
  ptr,  ; 4: the thread pool, or null
  ptr,  ; 5: the scratch memory of all threads
  i64,  ; 6: how many bytes of it each has
  i64,  ; 7: the step to run next
  i64   ; 8: not 0 once the run is to be given up; no task starts after that, so none meets a half-written array
}

; `buffers` has the address of each argument, and then of each result. It gives what program_resume does.
define i64 @program_start(ptr %frame, ptr %buffers) nounwind {
entry:
  %fields = load %Frame, ptr %frame
  %table = extractvalue %Frame %fields, 1
  %bindings = extractvalue %Frame %fields, 2
  %count = extractvalue %Frame %fields, 3
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %bind]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %bind, label %run
bind:
  %binding.at = getelementptr %Binding, ptr %bindings, i64 %i
  %binding = load %Binding, ptr %binding.at
  %slot = extractvalue %Binding %binding, 0
  %number = extractvalue %Binding %binding, 1
  %data.at = getelementptr ptr, ptr %buffers, i64 %number
  %data = load ptr, ptr %data.at
  %slot.at = getelementptr ptr, ptr %table, i64 %slot
  store ptr %data, ptr %slot.at
  %i.next = add i64 %i, 1
  br label %test
run:
  %resume = getelementptr %Frame, ptr %frame, i64 0, i32 7
  store i64 0, ptr %resume
  %request = call i64 @program_resume(ptr %frame)
  ret i64 %request
}

; Gives the target of the RETURN step that it reaches, or -1 if loops have run for so long that the caller should check for signals.
define i64 @program_resume(ptr %frame) nounwind {
entry:
  %fields = load %Frame, ptr %frame
  %steps = extractvalue %Frame %fields, 0
  %table = extractvalue %Frame %fields, 1
  %pool = extractvalue %Frame %fields, 4
  %scratch = extractvalue %Frame %fields, 5
  %stride = extractvalue %Frame %fields, 6
  %start = extractvalue %Frame %fields, 7
  %stop = getelementptr %Frame, ptr %frame, i64 0, i32 8
  br label %next
next:
  %at = phi i64 [%start, %entry], [%following, %call], [%following, %launch], [%branched, %branch], [%case, %switch],
                [%target, %jump], [%following, %attempt]
  %fuel = phi i64 [16777216, %entry], [%fuel, %call], [%fuel, %launch], [%fuel, %branch], [%fuel, %switch],
                  [%fuel.left, %jump], [%fuel, %attempt]
  %step.at = getelementptr %Step, ptr %steps, i64 %at
  %step = load %Step, ptr %step.at
  %action = extractvalue %Step %step, 0
  %slot = extractvalue %Step %step, 1
  %target = extractvalue %Step %step, 2
  %amount = extractvalue %Step %step, 3
  %buffers = getelementptr ptr, ptr %table, i64 %slot
  %function = inttoptr i64 %target to ptr
  %following = add i64 %at, 1
  %stopped = load atomic i64, ptr %stop monotonic, align 8
  %go = icmp eq i64 %stopped, 0
  br i1 %go, label %act, label %quit
quit:
  ret i64 0
act:
  %is.call = icmp eq i64 %action, 0
  br i1 %is.call, label %call, label %other
other:
  switch i64 %action, label %return [i64 1, label %launch  i64 2, label %branch  i64 3, label %switch  i64 4, label %jump
                                     i64 6, label %attempt]
call:
  call void %function(ptr %buffers, i64 0, ptr %scratch)
  br label %next
launch:
  call void @pool_run(ptr %pool, ptr %function, ptr %buffers, i64 %amount, ptr %scratch, i64 %stride, ptr %stop)
  br label %next
branch:
  %pred.at = load ptr, ptr %buffers
  %pred = load i8, ptr %pred.at
  %false = icmp eq i8 %pred, 0
  %branched = select i1 %false, i64 %target, i64 %following
  br label %next
switch:  ; as an unsigned number, a negative index is out of range too
  %index.at = load ptr, ptr %buffers
  %index = load i32, ptr %index.at
  %wide = zext i32 %index to i64
  %chosen = call i64 @llvm.umin.i64(i64 %wide, i64 %amount)
  %case = add i64 %following, %chosen
  br label %next
jump:
  %fuel.left = sub i64 %fuel, %amount
  %spent = icmp slt i64 %fuel.left, 0
  br i1 %spent, label %return, label %next
attempt:
  %failed = call i1 %function(ptr %buffers)
  br i1 %failed, label %return, label %next
return:
  %request = phi i64 [%target, %other], [-1, %jump], [%amount, %attempt]
  %later = phi i64 [%following, %other], [%target, %jump], [%following, %attempt]
  %resume = getelementptr %Frame, ptr %frame, i64 0, i32 7
  store i64 %later, ptr %resume
  ret i64 %request
}

; A phase whose "buffers" are a source, a destination, their size, and the bytes that one task copies.
define void @copy_bytes(ptr %buffers, i64 %task, ptr %scratch) nounwind {
entry:
  %fields = load { ptr, ptr, i64, i64 }, ptr %buffers
  %source = extractvalue { ptr, ptr, i64, i64 } %fields, 0
  %destination = extractvalue { ptr, ptr, i64, i64 } %fields, 1
  %total = extractvalue { ptr, ptr, i64, i64 } %fields, 2
  %piece = extractvalue { ptr, ptr, i64, i64 } %fields, 3
  %same = icmp eq ptr %source, %destination  ; as when the source is an argument that was donated
  br i1 %same, label %done, label %copy
copy:
  %offset = mul i64 %task, %piece
  %rest = sub i64 %total, %offset
  %bytes = call i64 @llvm.umin.i64(i64 %rest, i64 %piece)
  %from = getelementptr i8, ptr %source, i64 %offset
  %to = getelementptr i8, ptr %destination, i64 %offset
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  br label %done
done:
  ret void
}

; A phase whose "buffers" are a stopwatch and the number of one of its counters.
%Stopwatch = type { i64, i64, [0 x { i64, i64 }] }  ; a clock's number, its last reading, and nanoseconds and calls
define void @lap(ptr %buffers, i64 %task, ptr %scratch) nounwind {
  %timespec = alloca { i64, i64 }
  %fields = load { ptr, i64 }, ptr %buffers
  %stopwatch = extractvalue { ptr, i64 } %fields, 0
  %number = extractvalue { ptr, i64 } %fields, 1
  %clock.wide = load i64, ptr %stopwatch
  %last = getelementptr %Stopwatch, ptr %stopwatch, i64 0, i32 1
  %counter = getelementptr %Stopwatch, ptr %stopwatch, i64 0, i32 2, i64 %number
  %clock = trunc i64 %clock.wide to i32
  call i32 @clock_gettime(i32 %clock, ptr %timespec)
  %time = load { i64, i64 }, ptr %timespec
  %seconds = extractvalue { i64, i64 } %time, 0
  %fraction = extractvalue { i64, i64 } %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %before = load i64, ptr %last
  store i64 %now, ptr %last
  %elapsed = sub i64 %now, %before
  %increase = insertelement <2 x i64> <i64 0, i64 1>, i64 %elapsed, i32 0
  %old = load <2 x i64>, ptr %counter, align 8
  %new = add <2 x i64> %old, %increase
  store <2 x i64> %new, ptr %counter, align 8
  ret void
}

declare i32 @clock_gettime(i32, ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)
