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
