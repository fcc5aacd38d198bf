; The way from native code into Python. A client may call on any thread, with or without the GIL, and even while an
; exception is propagating, since that frees arrays.

@globals = global [sizeof(Globals) x i8] zeroinitializer, align 64
@three_integers = private constant [4 x i8] c"nnn\00"
@no_python = private constant [37 x i8] c"Python is exiting, or was interrupted"

; Runs the Python entry of that number, and gives its error or null. The only exceptions that get here are those of
; signal handlers, such as KeyboardInterrupt. Most callers abort on an error, so the entry gets further attempts, and
; the exception is raised when Python next runs on the main thread.
define internal ptr @enter_python(i64 %number, ptr %args) nounwind {
entry:
  %pending = alloca [3 x ptr]
  %pending.value = getelementptr ptr, ptr %pending, i64 1
  %pending.trace = getelementptr ptr, ptr %pending, i64 2
  %alive = call i32 @Py_IsInitialized()
  %dead = icmp eq i32 %alive, 0
  br i1 %dead, label %refuse, label %enter
enter:
  %gil = call i32 @PyGILState_Ensure()
  call void @PyErr_Fetch(ptr %pending, ptr %pending.value, ptr %pending.trace)
  %dispatch = load ptr, ptr @globals->Globals.dispatch
  br label %attempt
attempt:
  %attempts = phi i64 [0, %enter], [%attempts.next, %interrupted]
  %earlier = phi ptr [null, %enter], [%raised, %interrupted]
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %dispatch, ptr @three_integers, i64 %number, ptr %args, i64 %attempts)
  %failed = icmp eq ptr %result, null
  br i1 %failed, label %interrupted, label %returned
interrupted:
  %raised = call ptr @take_exception()
  call void @Py_DecRef(ptr %earlier)
  %attempts.next = add i64 %attempts, 1
  %again = icmp ult i64 %attempts.next, 16
  br i1 %again, label %attempt, label %leave
returned:
  %error = call ptr @PyLong_AsVoidPtr(ptr %result)
  call void @Py_DecRef(ptr %result)
  br label %leave
leave:
  %answer = phi ptr [%error, %returned], [null, %interrupted]
  %exception = phi ptr [%earlier, %returned], [%raised, %interrupted]
  %calm = icmp eq ptr %exception, null
  br i1 %calm, label %restore, label %defer
defer:
  call i32 @Py_AddPendingCall(ptr @raise_exception, ptr %exception)
  br label %restore
restore:
  %type = load ptr, ptr %pending
  %value = load ptr, ptr %pending.value
  %trace = load ptr, ptr %pending.trace
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %trace)
  call void @PyGILState_Release(i32 %gil)
  br i1 %failed, label %refuse, label %done
done:
  ret ptr %answer
refuse:
  %cancelled = call ptr @error_create(i32 1, ptr @no_python, i64 37)
  ret ptr %cancelled
}

; Clears the current exception, and gives it as one object.
define internal ptr @take_exception() nounwind {
  %type.at = alloca ptr
  %value.at = alloca ptr
  %trace.at = alloca ptr
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %trace.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %value.at, ptr %trace.at)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %trace = load ptr, ptr %trace.at
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %trace)
  ret ptr %value
}

define internal i32 @raise_exception(ptr %exception) nounwind {
  %type = call ptr @PyObject_Type(ptr %exception)
  call void @PyErr_Restore(ptr %type, ptr %exception, ptr null)
  ret i32 -1
}

; Gives up a reference to a Python object. It has the signature of Storage.release.
define void @release_object(ptr %unused, ptr %object) nounwind {
entry:
  %alive = call i32 @Py_IsInitialized()
  %dead = icmp eq i32 %alive, 0
  br i1 %dead, label %done, label %release
release:
  %gil = call i32 @PyGILState_Ensure()
  call void @Py_DecRef(ptr %object)
  call void @PyGILState_Release(i32 %gil)
  br label %done
done:
  ret void
}

; Likewise, for an object that need not go at once. It is also the deleter of a Loan. A thread that lacks the GIL leaves
; the object to the main one, which may be waiting for it with the GIL in hand.
define void @release_owner(ptr %object) nounwind {
entry:
  %alive = call i32 @Py_IsInitialized()
  %dead = icmp eq i32 %alive, 0
  br i1 %dead, label %done, label %look
look:
  %gil = call i32 @PyGILState_Check()
  %has.gil = icmp ne i32 %gil, 0
  br i1 %has.gil, label %now, label %later
later:
  %status = call i32 @Py_AddPendingCall(ptr @release_pending, ptr %object)
  %queued = icmp eq i32 %status, 0
  br i1 %queued, label %done, label %now
now:
  call void @release_object(ptr null, ptr %object)
  br label %done
done:
  ret void
}

define internal i32 @release_pending(ptr %object) nounwind {
  call void @Py_DecRef(ptr %object)
  ret i32 0
}

; Once Python has shut down, a thread that asks for the GIL is ended, and inside jaxlib that aborts the process. So while
; one thread exits, the others stay here. If Python still runs a second after all have arrived, it is waiting for them,
; and they go on.
define internal void @outwait_exit() nounwind {
entry:
  %exiting = load atomic i64, ptr @globals->Globals.exiting_thread monotonic, align 8
  %calm = icmp eq i64 %exiting, 0
  br i1 %calm, label %done, label %look
look:
  %self = call i64 @pthread_self()
  %is.exiting = icmp eq i64 %self, %exiting
  br i1 %is.exiting, label %done, label %wait
wait:
  %awaited = load atomic i64, ptr @globals->Globals.awaits_threads monotonic, align 8
  %early = icmp ne i64 %awaited, 0
  call i32 @sleep(i32 1)
  %alive = call i32 @Py_IsInitialized()
  %dead = icmp eq i32 %alive, 0
  %stay = or i1 %early, %dead
  br i1 %stay, label %wait, label %resume
resume:
  store atomic i64 0, ptr @globals->Globals.exiting_thread monotonic, align 8
  br label %done
done:
  ret void
}

define ptr @do_nothing() nounwind {
  ret ptr null
}

declare i64 @pthread_self()
declare i32 @sleep(i32)
declare i32 @Py_AddPendingCall(ptr, ptr)
declare void @Py_DecRef(ptr)
declare i32 @Py_IsInitialized()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare i32 @PyGILState_Check()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_Type(ptr)
