; Events. Execution is synchronous, so nearly all are Globals.ready. `waiters` is a list until the event is set, and
; then 1. An event has one reference for its client, and one for whoever will set it.

define internal ptr @event_create() nounwind {
  %event = call ptr @block_take(i64 sizeof(Event))
  store i64 2, ptr %event->Event.references
  store ptr null, ptr %event->Event.waiters
  store ptr null, ptr %event->Event.error
  ret ptr %event
}

; One that is set already, and owns the error.
define ptr @event_failed(ptr %error) nounwind {
  %event = call ptr @event_create()
  store ptr %error, ptr %event->Event.error
  call void @event_set(ptr null, ptr %event)
  ret ptr %event
}

define internal void @event_release(ptr %event) nounwind {
entry:
  %references = atomicrmw sub ptr %event->Event.references, i64 1 acq_rel
  %last = icmp eq i64 %references, 1
  br i1 %last, label %free, label %done
free:
  %error = load ptr, ptr %event->Event.error
  call void @free(ptr %error)
  call void @block_give(ptr %event, i64 sizeof(Event))
  br label %done
done:
  ret void
}

; It has the signature of Storage.release, for data that the client has lent until this event.
define internal void @event_set(ptr %unused, ptr %event) nounwind {
entry:
  %first = atomicrmw xchg ptr %event->Event.waiters, ptr inttoptr (i64 1 to ptr) acq_rel
  br label %test
test:
  %waiter = phi ptr [%first, %entry], [%next, %tell]
  %more = icmp ugt ptr %waiter, inttoptr (i64 1 to ptr)
  br i1 %more, label %tell, label %done
tell:
  %next = load ptr, ptr %waiter->Waiter.next
  %callback = load ptr, ptr %waiter->Waiter.callback
  %argument = load ptr, ptr %waiter->Waiter.argument
  call void @block_give(ptr %waiter, i64 sizeof(Waiter))
  %error = call ptr @event_error(ptr %event)
  call void %callback(ptr %error, ptr %argument)
  br label %test
done:
  call void @event_release(ptr %event)
  ret void
}

define internal i1 @event_is_set(ptr %event) nounwind {
  %waiters = load atomic i64, ptr %event->Event.waiters acquire, align 8
  %set = icmp eq i64 %waiters, 1
  ret i1 %set
}

define internal ptr @event_error(ptr %event) nounwind {
  %error = load ptr, ptr %event->Event.error
  %copy = call ptr @error_copy(ptr %error)
  ret ptr %copy
}

define ptr @Event_Create(ptr %args) nounwind {
  %event = call ptr @event_create()
  store ptr %event, ptr %args->Handle.handle
  ret ptr null
}

define ptr @Event_Destroy(ptr %args) nounwind {
entry:
  %event = load ptr, ptr %args->Handle.handle
  %none = icmp eq ptr %event, null
  br i1 %none, label %done, label %release
release:
  call void @event_release(ptr %event)
  br label %done
done:
  ret ptr null
}

define ptr @Event_Set(ptr %args) nounwind {
entry:
  %event = load ptr, ptr %args->EventSet.event
  %already = call i1 @event_is_set(ptr %event)
  br i1 %already, label %done, label %look
look:
  %code = load i32, ptr %args->EventSet.code
  %fine = icmp eq i32 %code, 0
  br i1 %fine, label %set, label %fail
fail:
  %text = load ptr, ptr %args->EventSet.message.address
  %length = load i64, ptr %args->EventSet.message.count
  %error = call ptr @error_create(i32 %code, ptr %text, i64 %length)
  store ptr %error, ptr %event->Event.error
  br label %set
set:
  call void @event_set(ptr null, ptr %event)
  br label %done
done:
  ret ptr null
}

define ptr @Event_IsReady(ptr %args) nounwind {
  %event = load ptr, ptr %args->Handle.handle
  %set = call i1 @event_is_set(ptr %event)
  store i1 %set, ptr %args->Handle.answer
  ret ptr null
}

; It serves as Event_Error too.
define ptr @Event_Await(ptr %args) nounwind {
entry:
  %event = load ptr, ptr %args->Handle.handle
  br label %look
look:
  %set = call i1 @event_is_set(ptr %event)
  br i1 %set, label %done, label %wait
wait:
  call i32 @usleep(i32 100)
  br label %look
done:
  %error = call ptr @event_error(ptr %event)
  ret ptr %error
}

define ptr @Event_OnReady(ptr %args) nounwind {
entry:
  %event = load ptr, ptr %args->OnReady.event
  %callback = load ptr, ptr %args->OnReady.callback
  %argument = load ptr, ptr %args->OnReady.argument
  br label %look
look:
  %first = load atomic i64, ptr %event->Event.waiters acquire, align 8
  %set = icmp eq i64 %first, 1
  br i1 %set, label %tell, label %join
join:
  %waiter = call ptr @block_take(i64 sizeof(Waiter))
  store i64 %first, ptr %waiter->Waiter.next
  store ptr %callback, ptr %waiter->Waiter.callback
  store ptr %argument, ptr %waiter->Waiter.argument
  %address = ptrtoint ptr %waiter to i64
  %outcome = cmpxchg ptr %event->Event.waiters, i64 %first, i64 %address release monotonic
  %joined = extractvalue { i64, i1 } %outcome, 1
  br i1 %joined, label %done, label %again
again:
  call void @block_give(ptr %waiter, i64 sizeof(Waiter))
  br label %look
tell:
  %error = call ptr @event_error(ptr %event)
  call void %callback(ptr %error, ptr %argument)
  br label %done
done:
  ret ptr null
}

declare i32 @usleep(i32)
