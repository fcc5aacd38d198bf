; Running a program on one device, as its Plan says. For a device with memory of its own, this only holds and checks
; the arguments, and Python enqueues the run. execution.py has all other runs, and every error.

%ParameterRecord = type [sizeof(Parameter) x i8]
%ResultRecord = type [sizeof(Result) x i8]
@no_room = private constant [58 x i8] c"Out of memory for the results and temporaries of a program"

define ptr @LoadedExecutable_Execute(ptr %args) nounwind {
  %error = call ptr @execute(ptr %args)
  call void @outwait_exit()
  ret ptr %error
}

define internal ptr @execute(ptr %args) nounwind {
entry:
  %plan = call ptr @usable_plan(ptr %args)
  %none = icmp eq ptr %plan, null
  br i1 %none, label %python, label %hold
hold:
  %lists = load ptr, ptr %args->Execute.argument_lists
  %arguments = load ptr, ptr %lists
  %count = load i64, ptr %args->Execute.argument_count
  %held = call i64 @hold_arguments(ptr %plan, ptr %arguments)
  %all = icmp eq i64 %held, %count
  br i1 %all, label %check, label %give.up
check:
  %clash = call i1 @donations_clash(ptr %plan, ptr %arguments)
  br i1 %clash, label %give.up, label %run
run:
  %on.device = load i1, ptr %plan->Plan.is_on_device
  br i1 %on.device, label %device, label %host
device:
  %device.error = call ptr @python.enqueue_run(ptr %args)
  br label %ran
host:
  %host.error = call ptr @run_plan(ptr %plan, ptr %args, ptr %arguments)
  br label %ran
ran:
  %error = phi ptr [%device.error, %device], [%host.error, %host]
  call void @drop_arguments(ptr %plan, ptr %arguments, i64 %count, i1 true)
  %events = load ptr, ptr %args->Execute.events
  %no.events = icmp eq ptr %events, null
  br i1 %no.events, label %done, label %announce
announce:
  store ptr @globals->Globals.ready, ptr %events
  br label %done
done:
  ret ptr %error
give.up:
  call void @drop_arguments(ptr %plan, ptr %arguments, i64 %held, i1 false)
  br label %python
python:
  %python.error = tail call ptr @python.LoadedExecutable_Execute(ptr %args)
  ret ptr %python.error
}

; Null unless the executable has a plan, and the call is of the usual kind.
define internal ptr @usable_plan(ptr %args) nounwind {
entry:
  %executable = load ptr, ptr %args->Execute.executable
  %plan = load ptr, ptr %executable->Executable.plan
  %options = load ptr, ptr %args->Execute.options
  %has.plan = icmp ne ptr %plan, null
  %has.options = icmp ne ptr %options, null
  %has.both = and i1 %has.plan, %has.options
  br i1 %has.both, label %look, label %none
look:
  %devices = load i64, ptr %args->Execute.device_count
  %one.device = icmp eq i64 %devices, 1
  %given = load i64, ptr %args->Execute.argument_count
  %wanted = load i64, ptr %plan->Plan.parameters.count
  %as.many = icmp eq i64 %given, %wanted
  %kept = load i64, ptr %options->ExecuteOptions.kept.count
  %none.kept = icmp eq i64 %kept, 0
  %named = load ptr, ptr %args->Execute.device
  %device = load ptr, ptr %plan->Plan.device
  %unnamed = icmp eq ptr %named, null
  %same = icmp eq ptr %named, %device
  %own.device = or i1 %unnamed, %same
  %is.parallel = load i1, ptr %plan->Plan.is_parallel
  %pool = load ptr, ptr @globals->Globals.pool
  %has.pool = icmp ne ptr %pool, null
  %has.threads = select i1 %is.parallel, i1 %has.pool, i1 true
  %usual.1 = and i1 %one.device, %as.many
  %usual.2 = and i1 %usual.1, %none.kept
  %usual.3 = and i1 %usual.2, %own.device
  %usual = and i1 %usual.3, %has.threads
  br i1 %usual, label %done, label %none
done:
  ret ptr %plan
none:
  ret ptr null
}

define internal ptr @parameter_at(ptr %plan, i64 %i) nounwind {
  %parameters = load ptr, ptr %plan->Plan.parameters.address
  %parameter = getelementptr %ParameterRecord, ptr %parameters, i64 %i
  ret ptr %parameter
}

define internal ptr @item(ptr %list, i64 %i) nounwind {
  %at = getelementptr ptr, ptr %list, i64 %i
  %item = load ptr, ptr %at
  ret ptr %item
}

; Gives how many it holds. It stops at one that is deleted, of another form, or in the wrong memory.
define internal i64 @hold_arguments(ptr %plan, ptr %arguments) nounwind {
entry:
  %count = load i64, ptr %plan->Plan.parameters.count
  %device = load ptr, ptr %plan->Plan.device
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %hold]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %check, label %done
check:
  %buffer = call ptr @item(ptr %arguments, i64 %i)
  %parameter = call ptr @parameter_at(ptr %plan, i64 %i)
  %wanted = load ptr, ptr %parameter->Parameter.form
  %form = load ptr, ptr %buffer->Buffer.form
  %is.token = icmp eq ptr %wanted, null
  %same.form = icmp eq ptr %wanted, %form
  %fits = or i1 %is.token, %same.form
  %memory = load ptr, ptr %buffer->Buffer.memory
  %home = load ptr, ptr %memory->Memory.device
  %at.home = icmp eq ptr %home, %device
  %on.host = load i1, ptr %memory->Memory.is_on_host
  %on.device = load i1, ptr %plan->Plan.is_on_device
  %same.side = xor i1 %on.host, %on.device
  %placed = and i1 %at.home, %same.side
  %right = and i1 %fits, %placed
  br i1 %right, label %hold, label %done
hold:
  %held = call i1 @buffer_hold(ptr %buffer)
  %i.next = add i64 %i, 1
  br i1 %held, label %test, label %done
done:
  ret i64 %i
}

; With `donate`, it deletes each donated one that nobody else holds, whether or not a result has taken its storage.
define internal void @drop_arguments(ptr %plan, ptr %arguments, i64 %count, i1 %donate) nounwind {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %drop]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %look, label %done
look:
  %buffer = call ptr @item(ptr %arguments, i64 %i)
  %parameter = call ptr @parameter_at(ptr %plan, i64 %i)
  %is.donated = load i1, ptr %parameter->Parameter.is_donated
  %deletes = and i1 %is.donated, %donate
  br i1 %deletes, label %delete, label %drop
delete:
  call i1 @buffer_claim(ptr %buffer)
  br label %drop
drop:
  call void @buffer_drop(ptr %buffer)
  %i.next = add i64 %i, 1
  br label %test
done:
  ret void
}

; Whether a donated buffer is given twice. Only one that has several holds can be.
define internal i1 @donations_clash(ptr %plan, ptr %arguments) nounwind {
entry:
  %count = load i64, ptr %plan->Plan.parameters.count
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %look], [%i.next, %search.next]
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i, %count
  br i1 %more, label %look, label %done
look:
  %buffer = call ptr @item(ptr %arguments, i64 %i)
  %parameter = call ptr @parameter_at(ptr %plan, i64 %i)
  %is.donated = load i1, ptr %parameter->Parameter.is_donated
  %state = load atomic i64, ptr %buffer->Buffer.state monotonic, align 8
  %is.shared = icmp uge i64 %state, 8
  %suspect = and i1 %is.donated, %is.shared
  br i1 %suspect, label %search, label %test
search:
  %j = phi i64 [0, %look], [%j.next, %search.next]
  %other = call ptr @item(ptr %arguments, i64 %j)
  %same = icmp eq ptr %other, %buffer
  %elsewhere = icmp ne i64 %j, %i
  %twice = and i1 %same, %elsewhere
  br i1 %twice, label %done, label %search.next
search.next:
  %j.next = add i64 %j, 1
  %j.more = icmp slt i64 %j.next, %count
  br i1 %j.more, label %search, label %test
done:
  ret i1 %more
}

; The arguments are held. It gives an error or null.
define internal ptr @run_plan(ptr %plan, ptr %args, ptr %arguments) nounwind {
entry:
  %unfinished = alloca [sizeof(Unfinished) x i8], align 8
  %lists = load ptr, ptr %args->Execute.result_lists
  %results = load ptr, ptr %lists
  %count = load i64, ptr %plan->Plan.results.count
  %bytes = load i64, ptr %plan->Plan.block_bytes
  %block = call ptr @block_take(i64 %bytes)
  %no.block = icmp eq ptr %block, null
  br i1 %no.block, label %no.room, label %prepare
prepare:
  %offset = load i64, ptr %plan->Plan.addresses
  %addresses = getelementptr i8, ptr %block, i64 %offset
  call void @fill_frame(ptr %plan, ptr %block)
  call void @bind_context(ptr %plan, ptr %args, ptr %block)
  call void @bind_arguments(ptr %plan, ptr %arguments, ptr %addresses)
  %made = call i64 @make_results(ptr %plan, ptr %arguments, ptr %results, ptr %addresses)
  %all = icmp eq i64 %made, %count
  br i1 %all, label %run, label %undo
run:
  %start = load ptr, ptr %plan->Plan.start
  %request = call i64 %start(ptr %block, ptr %addresses)
  %finished = icmp eq i64 %request, 0
  br i1 %finished, label %succeed, label %serve
serve:
  store ptr %args, ptr %unfinished->Unfinished.call
  store ptr %block, ptr %unfinished->Unfinished.block
  store i64 %request, ptr %unfinished->Unfinished.request
  %error = call ptr @python.finish_run(ptr %unfinished)
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %succeed, label %fail
succeed:
  call void @block_give(ptr %block, i64 %bytes)
  ret ptr null
fail:
  call void @destroy_results(ptr %results, i64 %count)
  call void @block_give(ptr %block, i64 %bytes)
  ret ptr %error
undo:
  call void @destroy_results(ptr %results, i64 %made)
  call void @block_give(ptr %block, i64 %bytes)
  br label %no.room
no.room:
  %exhausted = call ptr @error_create(i32 8, ptr @no_room, i64 58)
  ret ptr %exhausted
}

define internal void @fill_frame(ptr %plan, ptr %block) nounwind {
entry:
  %image = load ptr, ptr %plan->Plan.image.address
  %words = load i64, ptr %plan->Plan.image.count
  %bytes = shl i64 %words, 3
  call ptr @memcpy(ptr %block, ptr %image, i64 %bytes)
  %is.parallel = load i1, ptr %plan->Plan.is_parallel
  %shared.pool = load ptr, ptr @globals->Globals.pool
  %pool = select i1 %is.parallel, ptr %shared.pool, ptr null
  %pool.offset = load i64, ptr %plan->Plan.pool
  %pool.at = getelementptr i8, ptr %block, i64 %pool.offset
  store ptr %pool, ptr %pool.at
  %relocations = load ptr, ptr %plan->Plan.relocations.address
  %count = load i64, ptr %plan->Plan.relocations.count
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %relocate]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %relocate, label %done
relocate:
  %number.at = getelementptr i64, ptr %relocations, i64 %i
  %number = load i64, ptr %number.at
  %word.at = getelementptr i64, ptr %block, i64 %number
  %offset = load i64, ptr %word.at
  %address = getelementptr i8, ptr %block, i64 %offset
  store ptr %address, ptr %word.at
  %i.next = add i64 %i, 1
  br label %test
done:
  ret void
}

define internal void @bind_context(ptr %plan, ptr %args, ptr %block) nounwind {
  %options = load ptr, ptr %args->Execute.options
  %context = load ptr, ptr %options->ExecuteOptions.context
  %offset = load i64, ptr %plan->Plan.user_data
  %at = getelementptr i8, ptr %block, i64 %offset
  store ptr %context, ptr %at
  ret void
}

define internal void @bind(ptr %addresses, i64 %position, ptr %buffer) nounwind {
  %data = load ptr, ptr %buffer->Buffer.storage.data
  %at = getelementptr ptr, ptr %addresses, i64 %position
  store ptr %data, ptr %at
  ret void
}

define internal void @bind_arguments(ptr %plan, ptr %arguments, ptr %addresses) nounwind {
entry:
  %count = load i64, ptr %plan->Plan.parameters.count
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %bind]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %bind, label %done
bind:
  %buffer = call ptr @item(ptr %arguments, i64 %i)
  %parameter = call ptr @parameter_at(ptr %plan, i64 %i)
  %position = load i64, ptr %parameter->Parameter.position
  call void @bind(ptr %addresses, i64 %position, ptr %buffer)
  %i.next = add i64 %i, 1
  br label %test
done:
  ret void
}

; Gives how many it has made, which is too few if memory ran out.
define internal i64 @make_results(ptr %plan, ptr %arguments, ptr %results, ptr %addresses) nounwind {
entry:
  %records = load ptr, ptr %plan->Plan.results.address
  %count = load i64, ptr %plan->Plan.results.count
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %bind]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %make, label %done
make:
  %result = getelementptr %ResultRecord, ptr %records, i64 %i
  %buffer = call ptr @make_result(ptr %result, ptr %arguments)
  %full = icmp eq ptr %buffer, null
  br i1 %full, label %done, label %bind
bind:
  %at = getelementptr ptr, ptr %results, i64 %i
  store ptr %buffer, ptr %at
  %position = load i64, ptr %result->Result.position
  call void @bind(ptr %addresses, i64 %position, ptr %buffer)
  %i.next = add i64 %i, 1
  br label %test
done:
  ret i64 %i
}

; It takes the storage of its donor, if that is ours to write and nobody else holds it.
define internal ptr @make_result(ptr %result, ptr %arguments) nounwind {
entry:
  %form = load ptr, ptr %result->Result.form
  %memory = load ptr, ptr %result->Result.memory
  %number = load i64, ptr %result->Result.donor
  %has.donor = icmp sge i64 %number, 0
  br i1 %has.donor, label %look, label %allocate
look:
  %donor = call ptr @item(ptr %arguments, i64 %number)
  %writable = load i1, ptr %donor->Buffer.storage.is_writable
  br i1 %writable, label %claim, label %allocate
claim:
  %claimed = call i1 @buffer_claim(ptr %donor)
  br i1 %claimed, label %inherit, label %allocate
inherit:
  %heir = call ptr @buffer_create(ptr %form, ptr %memory)
  call ptr @memcpy(ptr %heir->Buffer.storage, ptr %donor->Buffer.storage, i64 sizeof(Storage))
  store ptr null, ptr %donor->Buffer.storage.release
  ret ptr %heir
allocate:
  %buffer = call ptr @buffer_allocate(ptr %form, ptr %memory)
  ret ptr %buffer
}

define internal void @destroy_results(ptr %results, i64 %count) nounwind {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %destroy]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %destroy, label %done
destroy:
  %buffer = call ptr @item(ptr %results, i64 %i)
  call void @buffer_destroy(ptr %buffer)
  %i.next = add i64 %i, 1
  br label %test
done:
  ret void
}
