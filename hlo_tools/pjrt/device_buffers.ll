; Buffers in a device's own memory, all of a run's at once. The owner of each is a Python object, a DeviceBuffer.
; Python calls these with the GIL.

; A new list of the owners of buffers that are held.
define ptr @owners_of(ptr %buffers, i64 %count) nounwind {
entry:
  %list = call ptr @PyList_New(i64 %count)
  %failed = icmp eq ptr %list, null
  br i1 %failed, label %done, label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %take]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %take, label %done
take:
  %buffer = call ptr @item(ptr %buffers, i64 %i)
  %owner = load ptr, ptr %buffer->Buffer.storage.owner
  call void @Py_IncRef(ptr %owner)
  call i32 @PyList_SetItem(ptr %list, i64 %i, ptr %owner)
  %i.next = add i64 %i, 1
  br label %test
done:
  ret ptr %list
}

; Makes a buffer for each of the plan's results, from a list of their owners and an array of their addresses.
define void @wrap_results(ptr %plan, ptr %owners, ptr %addresses, ptr %results) nounwind {
entry:
  %records = load ptr, ptr %plan->Plan.results.address
  %count = load i64, ptr %plan->Plan.results.count
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %wrap]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %wrap, label %done
wrap:
  %result = getelementptr [sizeof(Result) x i8], ptr %records, i64 %i
  %form = load ptr, ptr %result->Result.form
  %memory = load ptr, ptr %result->Result.memory
  %buffer = call ptr @buffer_create(ptr %form, ptr %memory)
  %data = call ptr @item(ptr %addresses, i64 %i)
  %owner = call ptr @PyList_GetItem(ptr %owners, i64 %i)
  call void @Py_IncRef(ptr %owner)
  store ptr %data, ptr %buffer->Buffer.storage.data
  store ptr @release_object, ptr %buffer->Buffer.storage.release
  store ptr %owner, ptr %buffer->Buffer.storage.owner
  %at = getelementptr ptr, ptr %results, i64 %i
  store ptr %buffer, ptr %at
  %i.next = add i64 %i, 1
  br label %test
done:
  ret void
}

declare void @Py_IncRef(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyList_New(i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
