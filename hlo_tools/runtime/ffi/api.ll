; The native side of the typed FFI: calling a handler, and the functions that a handler can call.
;
; Most of the FFI's structs begin with their size and a pointer to extensions, here a %Head. A function of the API takes
; one such struct, whose third field is usually the %Context. It gives null, or an %Error that its caller owns.

%Head = type { i64, ptr }
%Error = type { i64, ptr }                        ; a status code, and a message that it owns
%Buffer = type { %Head, i32, ptr, i64, ptr }      ; the element type, the data, the rank and the sizes
%Buffers = type { %Head, i64, ptr, ptr }          ; how many there are, the kind of each, and a pointer to each
%Attributes = type { %Head, i64, ptr, ptr, ptr }  ; how many there are, and the kind, the name and the value of each
%CallFrame = type { %Head, ptr, ptr, i32, %Buffers, %Buffers, %Attributes, ptr }
%Future = type { i64, ptr }                       ; 1 once it is complete, and then its error

; These are our own.
%Node = type { i64, ptr, ptr }   ; of a linked list: a type id, its value, and the next node
%State = type { i64, ptr, ptr }  ; a type id, an object or null, and its deleter or null
%Site = type {
  %State,      ; 0: what the instantiate stage has made
  ptr,         ; 1: the API's table
  [4 x ptr],   ; 2: for each stage, its handler or null
  i64,         ; 3: how many operands there are
  i64,         ; 4: how many results there are
  ptr,         ; 5: a %Buffer for each of both, with no data
  ptr,         ; 6: an i32 of 1 for each of both, which is the kind of a buffer
  %Attributes  ; 7
}
%Run = type { i64, i64, [2 x i64], ptr }     ; its id or 0, the device's ordinal, the Grid, and a list of user data
%Context = type { ptr, ptr, [3 x %State] }   ; the %Site, the %Run, and the state of each later stage of this call

@deleters = global ptr null  ; a list, for the types that have one
@last_run_id = internal global i64 0
@task_threads = internal global i64 0
@no_attributes = internal constant %Attributes { %Head { i64 48, ptr null }, i64 0, ptr null, ptr null, ptr null }
@no_stream = internal constant [36 x i8] c"a handler on the host has no stream\00"
@no_data = internal constant [38 x i8] c"the run has no user data of that type\00"
@no_state = internal constant [49 x i8] c"no state of that type has been set in that stage\00"
@has_state = internal constant [37 x i8] c"the state of that stage is set twice\00"
@no_grid = internal constant [47 x i8] c"the instantiate stage has no device assignment\00"
@no_memory = internal constant [14 x i8] c"out of memory\00"

; ---- Calling a handler ----

; A step of a program. Its slots: the %Site, room for the error, how many slots back the %Run is, and then the address of
; each operand and result. It says whether the call has failed.
define i1 @call_step(ptr %slots) nounwind {
  %fields = load { ptr, ptr, i64 }, ptr %slots
  %site = extractvalue { ptr, ptr, i64 } %fields, 0
  %distance = extractvalue { ptr, ptr, i64 } %fields, 2
  %back = sub i64 0, %distance
  %run = getelementptr i64, ptr %slots, i64 %back
  %addresses = getelementptr i64, ptr %slots, i64 3
  %error = call ptr @call_stages(ptr %site, ptr %run, ptr %addresses, i32 1, i32 3)
  %error.at = getelementptr i64, ptr %slots, i64 1
  store ptr %error, ptr %error.at
  %failed = icmp ne ptr %error, null
  ret i1 %failed
}

; The last step of a program, whose slots are the %Run. The next run in this frame starts with a blank one.
define void @end_run(ptr %run, i64 %task, ptr %scratch) nounwind {
  store %Run zeroinitializer, ptr %run
  ret void
}

; Call the handlers of the stages from `first` to `last`, until one fails. The call frame is on the stack, so several
; threads may be in one site.
define ptr @call_stages(ptr %site, ptr %run, ptr %addresses, i32 %first, i32 %last) nounwind {
entry:
  %fields = load %Site, ptr %site
  %api = extractvalue %Site %fields, 1
  %operands = extractvalue %Site %fields, 3
  %results = extractvalue %Site %fields, 4
  %templates = extractvalue %Site %fields, 5
  %kinds = extractvalue %Site %fields, 6
  %attributes = extractvalue %Site %fields, 7
  %count = add i64 %operands, %results
  %buffers = alloca %Buffer, i64 %count
  %pointers = alloca ptr, i64 %count
  %context = alloca %Context
  %frame = alloca %CallFrame
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %describe]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %describe, label %begin
describe:
  %template.at = getelementptr %Buffer, ptr %templates, i64 %i
  %template = load %Buffer, ptr %template.at
  %address.at = getelementptr ptr, ptr %addresses, i64 %i
  %address = load ptr, ptr %address.at
  %buffer = insertvalue %Buffer %template, ptr %address, 2
  %buffer.at = getelementptr %Buffer, ptr %buffers, i64 %i
  store %Buffer %buffer, ptr %buffer.at
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %buffer.at, ptr %pointer.at
  %i.next = add i64 %i, 1
  br label %test
begin:
  %context.1 = insertvalue %Context zeroinitializer, ptr %site, 0
  %context.2 = insertvalue %Context %context.1, ptr %run, 1
  store %Context %context.2, ptr %context
  store %CallFrame zeroinitializer, ptr %frame
  store i64 168, ptr %frame  ; handlers check this size, which leaves out the future
  %api.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 1
  store ptr %api, ptr %api.at
  %context.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 2
  store ptr %context, ptr %context.at
  %operands.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 4
  call void @list_buffers(ptr %operands.at, i64 %operands, ptr %kinds, ptr %pointers)
  %results.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 5
  %result.pointers = getelementptr ptr, ptr %pointers, i64 %operands
  call void @list_buffers(ptr %results.at, i64 %results, ptr %kinds, ptr %result.pointers)
  %attributes.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 6
  store %Attributes %attributes, ptr %attributes.at
  br label %stage
stage:
  %number = phi i32 [%first, %begin], [%number.next, %stage]
  %handler.at = getelementptr %Site, ptr %site, i64 0, i32 2, i32 %number
  %handler = load ptr, ptr %handler.at
  %error = call ptr @call_handler(ptr %handler, ptr %frame, i32 %number)
  %number.next = add i32 %number, 1
  %fine = icmp eq ptr %error, null
  %early = icmp slt i32 %number, %last
  %again = and i1 %fine, %early
  br i1 %again, label %stage, label %end
end:
  %prepared = getelementptr %Context, ptr %context, i64 0, i32 2, i64 0
  %initialized = getelementptr %Context, ptr %context, i64 0, i32 2, i64 1
  %executed = getelementptr %Context, ptr %context, i64 0, i32 2, i64 2
  call void @delete_state(ptr %executed)
  call void @delete_state(ptr %initialized)
  call void @delete_state(ptr %prepared)
  ret ptr %error
}

define internal void @list_buffers(ptr %list, i64 %count, ptr %kinds, ptr %pointers) nounwind {
  %list.1 = insertvalue %Buffers { %Head { i64 40, ptr null }, i64 0, ptr null, ptr null }, i64 %count, 1
  %list.2 = insertvalue %Buffers %list.1, ptr %kinds, 2
  %list.3 = insertvalue %Buffers %list.2, ptr %pointers, 3
  store %Buffers %list.3, ptr %list
  ret void
}

; A handler that is asynchronous leaves a future in the frame, and we wait for that.
define internal ptr @call_handler(ptr %handler, ptr %frame, i32 %stage) nounwind {
entry:
  %absent = icmp eq ptr %handler, null
  br i1 %absent, label %return, label %call
call:
  %stage.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 3
  %future.at = getelementptr %CallFrame, ptr %frame, i64 0, i32 7
  store i32 %stage, ptr %stage.at
  store ptr null, ptr %future.at
  %error = call ptr %handler(ptr %frame)
  %future = load ptr, ptr %future.at
  %failed = icmp ne ptr %error, null
  %synchronous = icmp eq ptr %future, null
  %ended = or i1 %failed, %synchronous
  br i1 %ended, label %return, label %look
look:
  %waits = phi i32 [0, %call], [%waits.next, %yield], [%waits, %sleep]
  %state = load atomic i64, ptr %future acquire, align 8
  %pending = icmp eq i64 %state, 0
  br i1 %pending, label %wait, label %complete
wait:
  %patient = icmp ult i32 %waits, 1000
  br i1 %patient, label %yield, label %sleep
yield:
  call i32 @sched_yield()
  %waits.next = add i32 %waits, 1
  br label %look
sleep:
  call i32 @usleep(i32 50)
  br label %look
complete:
  %late.at = getelementptr %Future, ptr %future, i64 0, i32 1
  %late = load ptr, ptr %late.at
  call void @free(ptr %future)
  br label %return
return:
  %result = phi ptr [null, %entry], [%error, %call], [%late, %complete]
  ret ptr %result
}

define void @delete_state(ptr %state) nounwind {
entry:
  %fields = load %State, ptr %state
  %object = extractvalue %State %fields, 1
  %deleter = extractvalue %State %fields, 2
  %none = icmp eq ptr %deleter, null
  br i1 %none, label %done, label %delete
delete:
  call void %deleter(ptr %object)
  br label %done
done:
  ret void
}

; ---- Errors ----

define ptr @new_error(i32 %code, ptr %message) nounwind {
  %error = call ptr @malloc(i64 16)
  %wide = zext i32 %code to i64
  %text = call ptr @strdup(ptr %message)
  %error.1 = insertvalue %Error poison, i64 %wide, 0
  %error.2 = insertvalue %Error %error.1, ptr %text, 1
  store %Error %error.2, ptr %error
  ret ptr %error
}

define void @delete_error(ptr %error) nounwind {
entry:
  %none = icmp eq ptr %error, null
  br i1 %none, label %done, label %delete
delete:
  %fields = load %Error, ptr %error
  %text = extractvalue %Error %fields, 1
  call void @free(ptr %text)
  call void @free(ptr %error)
  br label %done
done:
  ret void
}

%ErrorCreate = type { %Head, ptr, i32 }  ; the message and the code
define ptr @error_create(ptr %args) nounwind {
  %fields = load %ErrorCreate, ptr %args
  %message = extractvalue %ErrorCreate %fields, 1
  %code = extractvalue %ErrorCreate %fields, 2
  %error = call ptr @new_error(i32 %code, ptr %message)
  ret ptr %error
}

%ErrorDetails = type { %Head, ptr, ptr, i32 }  ; the error; room for its message and, in later versions, for its code
define void @error_details(ptr %args) nounwind {
entry:
  %error = call ptr @first_field(ptr %args)
  %fields = load %Error, ptr %error
  %text = extractvalue %Error %fields, 1
  %text.at = getelementptr %ErrorDetails, ptr %args, i64 0, i32 2
  store ptr %text, ptr %text.at
  %size = load i64, ptr %args
  %has.code = icmp ugt i64 %size, 32
  br i1 %has.code, label %code, label %done
code:
  %wide = extractvalue %Error %fields, 0
  %narrow = trunc i64 %wide to i32
  %code.at = getelementptr %ErrorDetails, ptr %args, i64 0, i32 3
  store i32 %narrow, ptr %code.at
  br label %done
done:
  ret void
}

define void @error_destroy(ptr %args) nounwind {
  %error = call ptr @first_field(ptr %args)
  call void @delete_error(ptr %error)
  ret void
}

; ---- State, and what a run knows ----

%Access = type { %Head, ptr, i32, ptr, ptr }  ; the context, the stage, the address of the type's id, and the object

define ptr @state_set(ptr %args) nounwind {
entry:
  %state = call ptr @state_of(ptr %args)
  %old = load %State, ptr %state
  %old.object = extractvalue %State %old, 1
  %vacant = icmp eq ptr %old.object, null
  br i1 %vacant, label %set, label %refuse
set:
  %fields = load %Access, ptr %args
  %id.at = extractvalue %Access %fields, 3
  %object = extractvalue %Access %fields, 4
  %id = load i64, ptr %id.at
  %list = load ptr, ptr @deleters
  %deleter = call ptr @find(ptr %list, i64 %id)
  %new.1 = insertvalue %State poison, i64 %id, 0
  %new.2 = insertvalue %State %new.1, ptr %object, 1
  %new.3 = insertvalue %State %new.2, ptr %deleter, 2
  store %State %new.3, ptr %state
  ret ptr null
refuse:
  %error = call ptr @new_error(i32 9, ptr @has_state)  ; FAILED_PRECONDITION
  ret ptr %error
}

define ptr @state_get(ptr %args) nounwind {
  %state.at = call ptr @state_of(ptr %args)
  %state = load %State, ptr %state.at
  %has = extractvalue %State %state, 0
  %object = extractvalue %State %state, 1
  %id.at.at = getelementptr %Access, ptr %args, i64 0, i32 3
  %id.at = load ptr, ptr %id.at.at
  %id = load i64, ptr %id.at
  %same = icmp eq i64 %id, %has
  %found = select i1 %same, ptr %object, ptr null
  %out = getelementptr %Access, ptr %args, i64 0, i32 4
  %error = call ptr @give(ptr %out, ptr %found, i32 5, ptr @no_state)  ; NOT_FOUND
  ret ptr %error
}

; That of the instantiate stage lasts as long as the site, and the others as long as one call.
define internal ptr @state_of(ptr %args) nounwind {
  %context = call ptr @first_field(ptr %args)
  %site = load ptr, ptr %context
  %stage.at = getelementptr %Access, ptr %args, i64 0, i32 2
  %stage = load i32, ptr %stage.at
  %later = sub i32 %stage, 1
  %bounded = call i32 @llvm.umin.i32(i32 %later, i32 2)
  %own = getelementptr %Context, ptr %context, i64 0, i32 2, i32 %bounded
  %lasts = icmp eq i32 %stage, 0
  %state = select i1 %lasts, ptr %site, ptr %own
  ret ptr %state
}

%Query = type { %Head, ptr, ptr, ptr }  ; the context, and one or two words, of which the last is for the answer

define ptr @user_data(ptr %args) nounwind {
  %run = call ptr @run_of(ptr %args)
  %list.at = getelementptr %Run, ptr %run, i64 0, i32 3
  %list = load ptr, ptr %list.at
  %id.at.at = getelementptr %Query, ptr %args, i64 0, i32 2
  %id.at = load ptr, ptr %id.at.at
  %id = load i64, ptr %id.at
  %found = call ptr @find(ptr %list, i64 %id)
  %out = getelementptr %Query, ptr %args, i64 0, i32 3
  %error = call ptr @give(ptr %out, ptr %found, i32 5, ptr @no_data)  ; NOT_FOUND
  ret ptr %error
}

; A run that Python has given no id gets one on first use. Those are negative, so that the two kinds never meet.
define ptr @run_id(ptr %args) nounwind {
  %run = call ptr @run_of(ptr %args)
  %last = atomicrmw sub ptr @last_run_id, i64 1 monotonic
  %fresh = sub i64 %last, 1
  cmpxchg ptr %run, i64 0, i64 %fresh monotonic monotonic
  %id = load i64, ptr %run
  %out = getelementptr %Query, ptr %args, i64 0, i32 2
  store i64 %id, ptr %out
  ret ptr null
}

define ptr @device_ordinal(ptr %args) nounwind {
  %run = call ptr @run_of(ptr %args)
  %ordinal.at = getelementptr %Run, ptr %run, i64 0, i32 1
  %wide = load i64, ptr %ordinal.at
  %ordinal = trunc i64 %wide to i32
  %out = getelementptr %Query, ptr %args, i64 0, i32 2
  store i32 %ordinal, ptr %out
  ret ptr null
}

; The Grid's counts are 0 in a blank %Run, which is on one device, and negative in the instantiate stage.
%Coordinates = type { %Head, ptr, [4 x i32] }  ; the context; room for the replica, the partition, and the count of each
define ptr @logical_device(ptr %args) nounwind {
entry:
  %run.at = call ptr @run_of(ptr %args)
  %run = load %Run, ptr %run.at
  %ordinal.wide = extractvalue %Run %run, 1
  %replicas.given = extractvalue %Run %run, 2, 0
  %partitions.given = extractvalue %Run %run, 2, 1
  %unassigned = icmp slt i64 %replicas.given, 0
  br i1 %unassigned, label %refuse, label %answer
answer:
  %replicas.wide = call i64 @llvm.umax.i64(i64 %replicas.given, i64 1)
  %partitions.wide = call i64 @llvm.umax.i64(i64 %partitions.given, i64 1)
  %ordinal = trunc i64 %ordinal.wide to i32
  %replicas = trunc i64 %replicas.wide to i32
  %partitions = trunc i64 %partitions.wide to i32
  %replica = udiv i32 %ordinal, %partitions
  %partition = urem i32 %ordinal, %partitions
  %found.1 = insertvalue [4 x i32] poison, i32 %replica, 0
  %found.2 = insertvalue [4 x i32] %found.1, i32 %partition, 1
  %found.3 = insertvalue [4 x i32] %found.2, i32 %replicas, 2
  %found.4 = insertvalue [4 x i32] %found.3, i32 %partitions, 3
  %out = getelementptr %Coordinates, ptr %args, i64 0, i32 2
  store [4 x i32] %found.4, ptr %out
  ret ptr null
refuse:
  %error = call ptr @new_error(i32 9, ptr @no_grid)  ; FAILED_PRECONDITION
  ret ptr %error
}

define ptr @stream(ptr %args) nounwind {
  %error = call ptr @new_error(i32 12, ptr @no_stream)  ; UNIMPLEMENTED
  ret ptr %error
}

define ptr @find_extension(ptr %args) nounwind {
  %out = getelementptr %Query, ptr %args, i64 0, i32 3
  store ptr null, ptr %out
  ret ptr null
}

define ptr @custom_options(ptr %args) nounwind {
  %out = getelementptr %Query, ptr %args, i64 0, i32 2
  store ptr @no_attributes, ptr %out
  ret ptr null
}

; ---- Memory, threads and futures ----

%Allocation = type { %Head, ptr, i64, i64, ptr }  ; the context, the size, the alignment, and room for the address
define ptr @allocate(ptr %args) nounwind {
  %address.at = alloca ptr
  store ptr null, ptr %address.at
  %fields = load %Allocation, ptr %args
  %size = extractvalue %Allocation %fields, 2
  %wish = extractvalue %Allocation %fields, 3
  %bytes = call i64 @llvm.umax.i64(i64 %size, i64 1)
  %alignment = call i64 @llvm.umax.i64(i64 %wish, i64 64)
  call i32 @posix_memalign(ptr %address.at, i64 %alignment, i64 %bytes)
  %address = load ptr, ptr %address.at
  %out = getelementptr %Allocation, ptr %args, i64 0, i32 4
  %error = call ptr @give(ptr %out, ptr %address, i32 8, ptr @no_memory)  ; RESOURCE_EXHAUSTED
  ret ptr %error
}

define ptr @release(ptr %args) nounwind {
  %address.at = getelementptr %Query, ptr %args, i64 0, i32 3
  %address = load ptr, ptr %address.at
  call void @free(ptr %address)
  ret ptr null
}

define ptr @thread_count(ptr %args) nounwind {
  %out.at = getelementptr %Query, ptr %args, i64 0, i32 2
  %out = load ptr, ptr %out.at
  store i64 CORES, ptr %out
  ret ptr null
}

; A task gets a thread of its own while a core is free, and otherwise runs here and now, which the FFI allows. The pool
; of the kernels will not do: it takes all the tasks of a job at once.
%Task = type { ptr, ptr }  ; a function and its argument
define ptr @schedule(ptr %args) nounwind {
entry:
  %thread = alloca i64
  %given.at = getelementptr %Query, ptr %args, i64 0, i32 2
  %given = load %Task, ptr %given.at
  %task = call ptr @malloc(i64 16)
  store %Task %given, ptr %task
  %earlier = atomicrmw add ptr @task_threads, i64 1 monotonic
  %busy = add i64 %earlier, 1
  %spare = icmp slt i64 %busy, CORES
  br i1 %spare, label %start, label %here
start:
  %status = call i32 @pthread_create(ptr %thread, ptr null, ptr @run_task, ptr %task)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %detach, label %here
detach:
  %handle = load i64, ptr %thread
  call i32 @pthread_detach(i64 %handle)
  ret ptr null
here:
  call ptr @run_task(ptr %task)
  ret ptr null
}

define internal ptr @run_task(ptr %task) nounwind {
  %fields = load %Task, ptr %task
  %function = extractvalue %Task %fields, 0
  %argument = extractvalue %Task %fields, 1
  call void @free(ptr %task)
  call void %function(ptr %argument)
  atomicrmw sub ptr @task_threads, i64 1 monotonic
  ret ptr null
}

%Completion = type { %Head, ptr, ptr }  ; the future, and its error if it has one

define ptr @future_create(ptr %args) nounwind {
  %future = call ptr @calloc(i64 1, i64 16)
  %out = getelementptr %Completion, ptr %args, i64 0, i32 1
  store ptr %future, ptr %out
  ret ptr null
}

define ptr @future_succeed(ptr %args) nounwind {
  %future = call ptr @first_field(ptr %args)
  store atomic i64 1, ptr %future release, align 8
  ret ptr null
}

define ptr @future_fail(ptr %args) nounwind {
  %fields = load %Completion, ptr %args
  %future = extractvalue %Completion %fields, 1
  %error = extractvalue %Completion %fields, 2
  %error.at = getelementptr %Future, ptr %future, i64 0, i32 1
  store ptr %error, ptr %error.at
  store atomic i64 1, ptr %future release, align 8
  ret ptr null
}

; ---- Helpers ----

define internal ptr @first_field(ptr %args) nounwind {
  %field.at = getelementptr %Query, ptr %args, i64 0, i32 1
  %field = load ptr, ptr %field.at
  ret ptr %field
}

define internal ptr @run_of(ptr %args) nounwind {
  %context = call ptr @first_field(ptr %args)
  %run.at = getelementptr %Context, ptr %context, i64 0, i32 1
  %run = load ptr, ptr %run.at
  ret ptr %run
}

; Store an answer. If it is null, give that error.
define internal ptr @give(ptr %out, ptr %answer, i32 %code, ptr %message) nounwind {
entry:
  store ptr %answer, ptr %out
  %none = icmp eq ptr %answer, null
  br i1 %none, label %fail, label %succeed
fail:
  %error = call ptr @new_error(i32 %code, ptr %message)
  ret ptr %error
succeed:
  ret ptr null
}

; The value that a list has for a type, or null.
define internal ptr @find(ptr %list, i64 %id) nounwind {
entry:
  br label %test
test:
  %node = phi ptr [%list, %entry], [%next, %compare]
  %ended = icmp eq ptr %node, null
  br i1 %ended, label %done, label %compare
compare:
  %fields = load %Node, ptr %node
  %key = extractvalue %Node %fields, 0
  %value = extractvalue %Node %fields, 1
  %next = extractvalue %Node %fields, 2
  %same = icmp eq i64 %key, %id
  br i1 %same, label %done, label %test
done:
  %found = phi ptr [null, %test], [%value, %compare]
  ret ptr %found
}

declare ptr @malloc(i64)
declare ptr @calloc(i64, i64)
declare i32 @posix_memalign(ptr, i64, i64)
declare ptr @strdup(ptr)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @llvm.umin.i32(i32, i32)
declare i64 @llvm.umax.i64(i64, i64)
