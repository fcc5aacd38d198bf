; The handles of an executable. One record serves as the loaded executable and as the plain one.

define ptr @LoadedExecutable_GetExecutable(ptr %args) nounwind {
  %executable = load ptr, ptr %args->Handle.handle
  atomicrmw add ptr %executable->Executable.handles, i64 1 monotonic
  store ptr %executable, ptr %args->Handle.answer
  ret ptr null
}

; It serves as LoadedExecutable_Destroy too.
define ptr @Executable_Destroy(ptr %args) nounwind {
entry:
  %executable = load ptr, ptr %args->Handle.handle
  %none = icmp eq ptr %executable, null
  br i1 %none, label %done, label %count
count:
  %handles = atomicrmw sub ptr %executable->Executable.handles, i64 1 acq_rel
  %last = icmp eq i64 %handles, 1
  br i1 %last, label %release, label %done
release:
  %owner = load ptr, ptr %executable->Executable.owner
  call void @release_owner(ptr %owner)
  br label %done
done:
  ret ptr null
}

define ptr @LoadedExecutable_Delete(ptr %args) nounwind {
  %executable = load ptr, ptr %args->Handle.handle
  store i8 1, ptr %executable->Executable.is_deleted
  store ptr null, ptr %executable->Executable.plan
  ret ptr null
}
