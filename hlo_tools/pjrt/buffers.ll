; The life of a buffer. Whoever uses its data *holds* it: a run, a transfer, or a view that the client has made.
; `state` is 4 for each hold, plus 2 once the client has destroyed the handle, plus 1 once the buffer is deleted.
; The data goes when a deleted buffer has no holds, and the record when it is destroyed as well.

; With no data yet.
define ptr @buffer_create(ptr %form, ptr %memory) nounwind {
  %buffer = call ptr @block_take(i64 sizeof(Buffer))
  store ptr null, ptr %buffer->Buffer.storage.data
  store ptr null, ptr %buffer->Buffer.storage.release
  store i8 0, ptr %buffer->Buffer.storage.is_writable
  store ptr %form, ptr %buffer->Buffer.form
  store ptr %memory, ptr %buffer->Buffer.memory
  store i64 0, ptr %buffer->Buffer.state
  ret ptr %buffer
}

; With data of any content, on the host. It gives null if there is no room.
define ptr @buffer_allocate(ptr %form, ptr %memory) nounwind {
entry:
  %bytes = load i64, ptr %form->Form.nbytes
  %data = call ptr @block_take(i64 %bytes)
  %none = icmp eq ptr %data, null
  br i1 %none, label %fail, label %wrap
fail:
  ret ptr null
wrap:
  %buffer = call ptr @buffer_create(ptr %form, ptr %memory)
  store ptr %data, ptr %buffer->Buffer.storage.data
  store ptr @block_give, ptr %buffer->Buffer.storage.release
  store i64 %bytes, ptr %buffer->Buffer.storage.owner
  store i8 1, ptr %buffer->Buffer.storage.is_writable
  ret ptr %buffer
}

; False if it is deleted.
define zeroext i1 @buffer_hold(ptr %buffer) nounwind {
entry:
  br label %look
look:
  %state = load atomic i64, ptr %buffer->Buffer.state monotonic, align 8
  %deleted = trunc i64 %state to i1
  br i1 %deleted, label %refuse, label %try
try:
  %state.more = add i64 %state, 4
  %outcome = cmpxchg ptr %buffer->Buffer.state, i64 %state, i64 %state.more acquire monotonic
  %held = extractvalue { i64, i1 } %outcome, 1
  br i1 %held, label %done, label %look
done:
  ret i1 true
refuse:
  ret i1 false
}

define internal void @buffer_drop(ptr %buffer) nounwind {
entry:
  %before = atomicrmw sub ptr %buffer->Buffer.state, i64 4 acq_rel
  switch i64 %before, label %done [i64 5, label %unused  i64 7, label %unused]
unused:
  %release = atomicrmw xchg ptr %buffer->Buffer.storage.release, ptr null acq_rel
  %data = load ptr, ptr %buffer->Buffer.storage.data
  %owner = load ptr, ptr %buffer->Buffer.storage.owner
  %released = icmp eq ptr %release, null
  br i1 %released, label %empty, label %free.data
free.data:
  call void %release(ptr %data, ptr %owner)
  br label %empty
empty:
  %destroyed = icmp eq i64 %before, 7
  br i1 %destroyed, label %free.record, label %done
free.record:
  call void @block_give(ptr %buffer, i64 sizeof(Buffer))
  br label %done
done:
  ret void
}

; A Python object that takes over the caller's hold. A `__del__` method could drop it too, but would swallow Ctrl-C.
define ptr @hold_capsule(ptr %buffer) nounwind {
  %capsule = call ptr @PyCapsule_New(ptr %buffer, ptr null, ptr @drop_capsule)
  ret ptr %capsule
}

define internal void @drop_capsule(ptr %capsule) nounwind {
  %buffer = call ptr @PyCapsule_GetPointer(ptr %capsule, ptr null)
  call void @buffer_drop(ptr %buffer)
  ret void
}

; Deletes a buffer that the caller holds, unless another holds it too. If so, the caller may take its storage.
define zeroext i1 @buffer_claim(ptr %buffer) nounwind {
  %outcome = cmpxchg ptr %buffer->Buffer.state, i64 4, i64 5 acquire monotonic
  %claimed = extractvalue { i64, i1 } %outcome, 1
  ret i1 %claimed
}

define internal void @buffer_end(ptr %buffer, i64 %flags) nounwind {
entry:
  %none = icmp eq ptr %buffer, null
  br i1 %none, label %done, label %end
end:
  atomicrmw add ptr %buffer->Buffer.state, i64 4 acquire
  atomicrmw or ptr %buffer->Buffer.state, i64 %flags monotonic
  call void @buffer_drop(ptr %buffer)
  br label %done
done:
  ret void
}

define void @buffer_delete(ptr %buffer) nounwind {
  tail call void @buffer_end(ptr %buffer, i64 1)
  ret void
}

define internal void @buffer_destroy(ptr %buffer) nounwind {
  tail call void @buffer_end(ptr %buffer, i64 3)
  ret void
}

define internal i1 @buffer_is_on_host(ptr %buffer) nounwind {
  %memory = load ptr, ptr %buffer->Buffer.memory
  %on.host = load i1, ptr %memory->Memory.is_on_host
  ret i1 %on.host
}

; False if it is deleted, or in a device's own memory.
define internal i1 @buffer_hold_on_host(ptr %buffer) nounwind {
entry:
  %on.host = call i1 @buffer_is_on_host(ptr %buffer)
  br i1 %on.host, label %hold, label %refuse
hold:
  %held = call i1 @buffer_hold(ptr %buffer)
  ret i1 %held
refuse:
  ret i1 false
}

define ptr @Buffer_Delete(ptr %args) nounwind {
  %buffer = load ptr, ptr %args->Handle.handle
  call void @buffer_delete(ptr %buffer)
  ret ptr null
}

define ptr @Buffer_Destroy(ptr %args) nounwind {
  %buffer = load ptr, ptr %args->Handle.handle
  call void @buffer_destroy(ptr %buffer)
  ret ptr null
}

define ptr @Buffer_IsDeleted(ptr %args) nounwind {
  %buffer = load ptr, ptr %args->Handle.handle
  %state = load atomic i64, ptr %buffer->Buffer.state acquire, align 8
  %deleted = trunc i64 %state to i1
  store i1 %deleted, ptr %args->Handle.answer
  ret ptr null
}

define ptr @Buffer_ReadyEvent(ptr %args) nounwind {
entry:
  %buffer = load ptr, ptr %args->Handle.handle
  %on.host = call i1 @buffer_is_on_host(ptr %buffer)
  br i1 %on.host, label %ready, label %python
ready:
  store ptr @globals->Globals.ready, ptr %args->Handle.answer
  ret ptr null
python:
  %error = tail call ptr @python.Buffer_ReadyEvent(ptr %args)
  ret ptr %error
}

define ptr @Buffer_IncreaseExternalReferenceCount(ptr %args) nounwind {
entry:
  %buffer = load ptr, ptr %args->Handle.handle
  %held = call i1 @buffer_hold_on_host(ptr %buffer)
  br i1 %held, label %done, label %python
done:
  ret ptr null
python:
  %error = tail call ptr @python.Buffer_IncreaseExternalReferenceCount(ptr %args)
  ret ptr %error
}

define ptr @Buffer_DecreaseExternalReferenceCount(ptr %args) nounwind {
entry:
  %buffer = load ptr, ptr %args->Handle.handle
  %state = load atomic i64, ptr %buffer->Buffer.state monotonic, align 8
  %held = icmp uge i64 %state, 4
  br i1 %held, label %drop, label %python
drop:
  call void @buffer_drop(ptr %buffer)
  ret ptr null
python:
  %error = tail call ptr @python.Buffer_DecreaseExternalReferenceCount(ptr %args)
  ret ptr %error
}

declare ptr @PyCapsule_GetPointer(ptr, ptr)
declare ptr @PyCapsule_New(ptr, ptr, ptr)
