; The context of a run, which JAX makes for each call. It is the head of a list of user data, in the form in which
; the handlers of the typed FFI search it.

define ptr @ExecuteContext_Create(ptr %args) nounwind {
  %context = call ptr @new_user_data(i64 0, ptr null, ptr null)
  store ptr %context, ptr %args->Handle.handle
  ret ptr null
}

define ptr @ExecuteContext_Destroy(ptr %args) nounwind {
entry:
  %context = load ptr, ptr %args->Handle.handle
  br label %test
test:
  %node = phi ptr [%context, %entry], [%next, %destroy]
  %ended = icmp eq ptr %node, null
  br i1 %ended, label %done, label %destroy
destroy:
  %next = load ptr, ptr %node->UserData.next
  call void @free(ptr %node)
  br label %test
done:
  ret ptr null
}

define ptr @FFI_AddUserData(ptr %args) nounwind {
  %context = load ptr, ptr %args->AddUserData.context
  %type = load i64, ptr %args->AddUserData.type
  %data = load ptr, ptr %args->AddUserData.data
  %rest = load ptr, ptr %context->UserData.next
  %node = call ptr @new_user_data(i64 %type, ptr %data, ptr %rest)
  store ptr %node, ptr %context->UserData.next
  ret ptr null
}

define internal ptr @new_user_data(i64 %type, ptr %data, ptr %next) nounwind {
  %node = call ptr @malloc(i64 sizeof(UserData))
  store i64 %type, ptr %node->UserData.type
  store ptr %data, ptr %node->UserData.data
  store ptr %next, ptr %node->UserData.next
  ret ptr %node
}
