; The usual transfers: of dense arrays, within the host's memory. transfers.py has the others.

; Where Globals.forms keeps the row-major form of this type and these sizes, if it has that.
define ptr @form_slot(i32 %type, ptr %dims, i64 %rank) nounwind {
entry:
  %seed = zext i32 %type to i64
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %mix]
  %hash = phi i64 [%seed, %entry], [%hash.next, %mix]
  %stirred = mul i64 %hash, -7046029254386353131
  %more = icmp slt i64 %i, %rank
  br i1 %more, label %mix, label %done
mix:
  %size.at = getelementptr i64, ptr %dims, i64 %i
  %size = load i64, ptr %size.at
  %hash.next = add i64 %stirred, %size
  %i.next = add i64 %i, 1
  br label %test
done:
  %high = lshr i64 %stirred, 40
  %number = urem i64 %high, FORM_SLOTS
  %slot = getelementptr ptr, ptr @globals->Globals.forms, i64 %number
  ret ptr %slot
}

; Whether a Span has these words.
define internal i1 @span_equals(ptr %span, ptr %words, i64 %count) nounwind {
entry:
  %own.count = load i64, ptr %span->Span.count
  %as.many = icmp eq i64 %own.count, %count
  br i1 %as.many, label %compare, label %differ
compare:
  %own = load ptr, ptr %span->Span.address
  %bytes = shl i64 %count, 3
  %order = call i32 @memcmp(ptr %own, ptr %words, i64 %bytes)
  %equal = icmp eq i32 %order, 0
  ret i1 %equal
differ:
  ret i1 false
}

; Whether a client's layout, which may be null, is that of a form.
define internal i1 @layout_suits(ptr %layout, ptr %form) nounwind {
entry:
  %none = icmp eq ptr %layout, null
  br i1 %none, label %suits, label %look
look:
  %kind = load i32, ptr %layout->GivenLayout.is_strides
  %is.order = icmp eq i32 %kind, 0
  br i1 %is.order, label %compare, label %differ
compare:
  %order = load ptr, ptr %form->Form.minor_to_major
  %rank = load i64, ptr %form->Form.dims.count
  %equal = call i1 @span_equals(ptr %layout->GivenLayout.numbers, ptr %order, i64 %rank)
  ret i1 %equal
suits:
  ret i1 true
differ:
  ret i1 false
}

; The form of the array that is being transferred, if that is known and the array is row-major. Otherwise null.
define internal ptr @known_form(ptr %args) nounwind {
entry:
  %type = load i32, ptr %args->FromHost.type
  %dims = load ptr, ptr %args->FromHost.dims.address
  %rank = load i64, ptr %args->FromHost.dims.count
  %slot = call ptr @form_slot(i32 %type, ptr %dims, i64 %rank)
  %form = load atomic ptr, ptr %slot acquire, align 8
  %empty = icmp eq ptr %form, null
  br i1 %empty, label %unknown, label %compare
compare:
  %own.type = load i32, ptr %form->Form.type
  %same.type = icmp eq i32 %own.type, %type
  %same.dims = call i1 @span_equals(ptr %form->Form.dims, ptr %dims, i64 %rank)
  %same = and i1 %same.type, %same.dims
  br i1 %same, label %arrangement, label %unknown
arrangement:
  %stride.count = load i64, ptr %args->FromHost.strides.count
  %no.strides = icmp eq i64 %stride.count, 0
  %strides = load ptr, ptr %form->Form.strides
  %same.strides = call i1 @span_equals(ptr %args->FromHost.strides, ptr %strides, i64 %rank)
  %dense = or i1 %no.strides, %same.strides
  %layout = load ptr, ptr %args->FromHost.layout
  %suits = call i1 @layout_suits(ptr %layout, ptr %form)
  %fits = and i1 %dense, %suits
  %known = select i1 %fits, ptr %form, ptr null
  ret ptr %known
unknown:
  ret ptr null
}

define ptr @Client_BufferFromHostBuffer(ptr %args) nounwind {
entry:
  %form = call ptr @known_form(ptr %args)
  %memory = load ptr, ptr %args->FromHost.memory
  %no.form = icmp eq ptr %form, null
  %no.memory = icmp eq ptr %memory, null
  %unusual = or i1 %no.form, %no.memory
  br i1 %unusual, label %python, label %transfer
transfer:
  %transferred = call i1 @transfer_dense(ptr %args, ptr %form, ptr %memory)
  br i1 %transferred, label %done, label %python
done:
  ret ptr null
python:
  %error = tail call ptr @python.Client_BufferFromHostBuffer(ptr %args)
  ret ptr %error
}

; The client's array is laid out as the form says. False if the memory is a device's own, or has no room.
; It borrows the array when XLA:CPU would: if the client allows that and the array is aligned to 64. So a program that
; changes its array afterwards sees the same on both.
define zeroext i1 @transfer_dense(ptr %args, ptr %form, ptr %memory) nounwind {
entry:
  %on.host = load i1, ptr %memory->Memory.is_on_host
  br i1 %on.host, label %choose, label %refuse
choose:
  %data = load ptr, ptr %args->FromHost.data
  %address = ptrtoint ptr %data to i64
  %misalignment = and i64 %address, 63
  %aligned = icmp eq i64 %misalignment, 0
  %semantics = load i32, ptr %args->FromHost.semantics
  %offered = icmp uge i32 %semantics, 2
  %borrows = and i1 %aligned, %offered
  br i1 %borrows, label %borrow, label %copy
borrow:
  %view = call ptr @buffer_create(ptr %form, ptr %memory)
  %returned = call ptr @event_create()
  store ptr %data, ptr %view->Buffer.storage.data
  store ptr @event_set, ptr %view->Buffer.storage.release
  store ptr %returned, ptr %view->Buffer.storage.owner
  store ptr %returned, ptr %args->FromHost.done
  store ptr %view, ptr %args->FromHost.buffer
  ret i1 true
copy:
  %buffer = call ptr @buffer_copy_of(ptr %data, ptr %form, ptr %memory)
  store ptr @globals->Globals.ready, ptr %args->FromHost.done
  store ptr %buffer, ptr %args->FromHost.buffer
  %copied = icmp ne ptr %buffer, null
  ret i1 %copied
refuse:
  ret i1 false
}

; Null if there is no room.
define internal ptr @buffer_copy_of(ptr %data, ptr %form, ptr %memory) nounwind {
entry:
  %buffer = call ptr @buffer_allocate(ptr %form, ptr %memory)
  %full = icmp eq ptr %buffer, null
  br i1 %full, label %done, label %copy
copy:
  %own = load ptr, ptr %buffer->Buffer.storage.data
  %bytes = load i64, ptr %form->Form.nbytes
  call ptr @memcpy(ptr %own, ptr %data, i64 %bytes)
  br label %done
done:
  ret ptr %buffer
}

define ptr @Buffer_ToHostBuffer(ptr %args) nounwind {
entry:
  %buffer = load ptr, ptr %args->ToHost.buffer
  %form = load ptr, ptr %buffer->Buffer.form
  %layout = load ptr, ptr %args->ToHost.layout
  %suits = call i1 @layout_suits(ptr %layout, ptr %form)
  %target = load ptr, ptr %args->ToHost.data
  %has.target = icmp ne ptr %target, null
  %usual = and i1 %suits, %has.target
  br i1 %usual, label %measure, label %python
measure:
  %room = load i64, ptr %args->ToHost.nbytes
  %bytes = load i64, ptr %form->Form.nbytes
  %fits = icmp uge i64 %room, %bytes
  br i1 %fits, label %hold, label %python
hold:
  %held = call i1 @buffer_hold_on_host(ptr %buffer)
  br i1 %held, label %copy, label %python
copy:
  %data = load ptr, ptr %buffer->Buffer.storage.data
  call ptr @memcpy(ptr %target, ptr %data, i64 %bytes)
  call void @buffer_drop(ptr %buffer)
  store ptr @globals->Globals.ready, ptr %args->ToHost.done
  ret ptr null
python:
  %error = tail call ptr @python.Buffer_ToHostBuffer(ptr %args)
  ret ptr %error
}

define ptr @Buffer_CopyToMemory(ptr %args) nounwind {
entry:
  %buffer = load ptr, ptr %args->CopyTo.buffer
  %memory = load ptr, ptr %args->CopyTo.target
  %to.host = load i1, ptr %memory->Memory.is_on_host
  br i1 %to.host, label %hold, label %python
hold:
  %held = call i1 @buffer_hold_on_host(ptr %buffer)
  br i1 %held, label %copy, label %python
copy:
  %data = load ptr, ptr %buffer->Buffer.storage.data
  %form = load ptr, ptr %buffer->Buffer.form
  %new = call ptr @buffer_copy_of(ptr %data, ptr %form, ptr %memory)
  call void @buffer_drop(ptr %buffer)
  %full = icmp eq ptr %new, null
  br i1 %full, label %python, label %done
done:
  store ptr %new, ptr %args->CopyTo.copy
  ret ptr null
python:
  %error = tail call ptr @python.Buffer_CopyToMemory(ptr %args)
  ret ptr %error
}
