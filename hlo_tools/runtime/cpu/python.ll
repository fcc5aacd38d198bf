; Python's way into program.ll. Asking NumPy for each array's address costs more than a small module takes to run,
; so this reads them from the objects. native.py fills in the two offsets.

%Call = type { ptr, ptr, i64 }  ; the frame; room for the addresses; how many arrays there are

define i64 @start_on_arrays(ptr %call, ptr %tuple) nounwind {
entry:
  %fields = load %Call, ptr %call
  %frame = extractvalue %Call %fields, 0
  %buffers = extractvalue %Call %fields, 1
  %count = extractvalue %Call %fields, 2
  %items = getelementptr i8, ptr %tuple, i64 TUPLE_ITEMS
  br label %test
test:
  %i = phi i64 [0, %entry], [%i.next, %read]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %read, label %run
read:
  %array.at = getelementptr ptr, ptr %items, i64 %i
  %array = load ptr, ptr %array.at
  %data.at = getelementptr i8, ptr %array, i64 ARRAY_DATA
  %data = load ptr, ptr %data.at
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %i
  store ptr %data, ptr %buffer.at
  %i.next = add i64 %i, 1
  br label %test
run:
  %request = call i64 @program_start(ptr %frame, ptr %buffers)
  ret i64 %request
}

; The same as a built-in function of Python, which first checks the arguments. Python's own checks, with a call through
; ctypes, take longer than a small module does. `self` is a NumPy array that holds a %Checks.

%Array = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; NumPy's: data, rank, sizes, strides, base, dtype, flags
%Form = type { ptr, i64 }  ; an argument's dtype and rank, which its sizes follow
%Checks = type {  ; a %Form for each argument follows
  ptr,  ; 0: the %Call
  i64,  ; 1: how many arguments there are
  ptr,  ; 2: numpy.ndarray
  ptr,  ; 3: PyEval_SaveThread
  ptr,  ; 4: PyEval_RestoreThread
  ptr   ; 5: PyLong_FromLongLong
}

; Gives -2, and runs nothing, unless the tuple has the right length and each argument is a plain array of its form.
define ptr @start_if_conforming(ptr %self, ptr %tuple) {
entry:
  %checks.at = getelementptr i8, ptr %self, i64 ARRAY_DATA
  %checks = load ptr, ptr %checks.at
  %fields = load %Checks, ptr %checks
  %call = extractvalue %Checks %fields, 0
  %forms = getelementptr %Checks, ptr %checks, i64 1
  %count = extractvalue %Checks %fields, 1
  %ndarray = extractvalue %Checks %fields, 2
  %release = extractvalue %Checks %fields, 3
  %acquire = extractvalue %Checks %fields, 4
  %to.int = extractvalue %Checks %fields, 5
  %items = getelementptr i8, ptr %tuple, i64 TUPLE_ITEMS
  %length.at = getelementptr i8, ptr %tuple, i64 ARRAY_DATA  ; it too follows the object's header
  %length = load i64, ptr %length.at
  %wanted.at = getelementptr %Call, ptr %call, i64 0, i32 2
  %wanted = load i64, ptr %wanted.at
  %complete = icmp eq i64 %length, %wanted
  br i1 %complete, label %test, label %return
test:
  %i = phi i64 [0, %entry], [%i.next, %check]
  %form = phi ptr [%forms, %entry], [%form.next, %check]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %check, label %run
check:
  %object.at = getelementptr ptr, ptr %items, i64 %i
  %object = load ptr, ptr %object.at
  %rank.at = getelementptr %Form, ptr %form, i64 0, i32 1
  %rank = load i64, ptr %rank.at
  %dims = getelementptr %Form, ptr %form, i64 1
  %form.next = getelementptr i64, ptr %dims, i64 %rank
  %conforms = call i1 @conforms(ptr %object, ptr %ndarray, ptr %form)
  %i.next = add i64 %i, 1
  br i1 %conforms, label %test, label %return
run:
  %thread = call ptr %release()
  %request = call i64 @start_on_arrays(ptr %call, ptr %tuple)
  call void %acquire(ptr %thread)
  br label %return
return:
  %answer = phi i64 [-2, %entry], [-2, %check], [%request, %run]
  %int = call ptr %to.int(i64 %answer)
  ret ptr %int
}

define internal i1 @conforms(ptr %object, ptr %ndarray, ptr %form) nounwind {
entry:
  %array = getelementptr i8, ptr %object, i64 ARRAY_DATA
  %type.at = getelementptr ptr, ptr %array, i64 -1  ; the header ends with it
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %kind, label %differs
kind:
  %found = load %Array, ptr %array
  %wanted = load %Form, ptr %form
  %rank.narrow = extractvalue %Array %found, 1
  %rank = sext i32 %rank.narrow to i64
  %dtype = extractvalue %Array %found, 5
  %flags = extractvalue %Array %found, 6
  %dtype.wanted = extractvalue %Form %wanted, 0
  %rank.wanted = extractvalue %Form %wanted, 1
  %layout = and i32 %flags, 257  ; C-contiguous and aligned
  %is.plain = icmp eq i32 %layout, 257
  %same.dtype = icmp eq ptr %dtype, %dtype.wanted
  %same.rank = icmp eq i64 %rank, %rank.wanted
  %same.both = and i1 %same.dtype, %same.rank
  %same.kind = and i1 %same.both, %is.plain
  br i1 %same.kind, label %sizes, label %differs
sizes:
  %dims = extractvalue %Array %found, 2
  %dims.wanted = getelementptr %Form, ptr %form, i64 1
  %bytes = shl i64 %rank, 3
  %order = call i32 @memcmp(ptr %dims, ptr %dims.wanted, i64 %bytes)
  %same.sizes = icmp eq i32 %order, 0
  ret i1 %same.sizes
differs:
  ret i1 false
}

declare i32 @memcmp(ptr, ptr, i64)
