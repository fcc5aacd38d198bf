; Errors. A client reads one through the entries, or through the methods that it starts with.

@error_methods = internal constant { i64, i64, ptr, ptr, ptr, ptr, ptr }
  { i64 56, i64 8, ptr null, ptr @free, ptr @error_message, ptr @error_code, ptr @do_nothing }

define ptr @error_create(i32 %code, ptr %message, i64 %length) nounwind {
  %bytes = add i64 %length, sizeof(Error)
  %error = call ptr @malloc(i64 %bytes)
  %text = getelementptr i8, ptr %error, i64 sizeof(Error)
  call ptr @memcpy(ptr %text, ptr %message, i64 %length)
  store ptr @error_methods, ptr %error->Error.methods
  store i32 %code, ptr %error->Error.code
  store ptr %text, ptr %error->Error.message.address
  store i64 %length, ptr %error->Error.message.count
  ret ptr %error
}

; Of null, it gives null.
define internal ptr @error_copy(ptr %error) nounwind {
entry:
  %none = icmp eq ptr %error, null
  br i1 %none, label %fine, label %copy
fine:
  ret ptr null
copy:
  %code = load i32, ptr %error->Error.code
  %text = load ptr, ptr %error->Error.message.address
  %length = load i64, ptr %error->Error.message.count
  %new = call ptr @error_create(i32 %code, ptr %text, i64 %length)
  ret ptr %new
}

define internal void @error_message(ptr %error, ptr %text.at, ptr %length.at) nounwind {
  %text = load ptr, ptr %error->Error.message.address
  %length = load i64, ptr %error->Error.message.count
  store ptr %text, ptr %text.at
  store i64 %length, ptr %length.at
  ret void
}

define internal i32 @error_code(ptr %error) nounwind {
  %code = load i32, ptr %error->Error.code
  ret i32 %code
}

define void @Error_Destroy(ptr %args) nounwind {
  %error = load ptr, ptr %args->Handle.handle
  call void @free(ptr %error)
  ret void
}
