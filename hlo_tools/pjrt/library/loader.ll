; The code of the plugin's shared library: it starts Python, unless the process has it, and asks it for the PJRT_Api.
; loader.py adds the constants @libpython, @interpreter and @script, and one for each "quoted" name.
; Every pointer to a function of the C library is a volatile variable, so that LLVM never calls that function directly.

declare void @dlopen()
declare void @dlsym()
declare void @dlerror()
declare void @dprintf()
declare void @pthread_once()
@dlopen.pointer = internal global ptr @dlopen
@dlsym.pointer = internal global ptr @dlsym
@dlerror.pointer = internal global ptr @dlerror
@dprintf.pointer = internal global ptr @dprintf
@pthread_once.pointer = internal global ptr @pthread_once

@once = internal global i64 0
@api = internal global ptr null
@complaint = private constant [35 x i8] c"hlo_tools: cannot load Python: %s\0A\00"

; Null if Python or hlo_tools cannot be loaded. The reason is then on stderr.
define ptr @GetPjrtApi() nounwind {
  %pthread_once = load volatile ptr, ptr @pthread_once.pointer
  call i32 %pthread_once(ptr @once, ptr @load)
  %api = load ptr, ptr @api
  ret ptr %api
}

define internal void @load() nounwind {
  %present = call ptr @find(ptr @"Py_IsInitialized")
  %is_present = icmp ne ptr %present, null
  br i1 %is_present, label %loaded, label %open
open:
  %dlopen = load volatile ptr, ptr @dlopen.pointer
  %library = call ptr %dlopen(ptr @libpython, i32 258)  ; RTLD_NOW | RTLD_GLOBAL: extension modules need its symbols
  %is_open = icmp ne ptr %library, null
  br i1 %is_open, label %loaded, label %failed
loaded:
  call void @start_python()
  call void @run_script()
  ret void
failed:
  %dlerror = load volatile ptr, ptr @dlerror.pointer
  %reason = call ptr %dlerror()
  %dprintf = load volatile ptr, ptr @dprintf.pointer
  call i32 (i32, ptr, ...) %dprintf(i32 2, ptr @complaint, ptr %reason)
  ret void
}

; A symbol of any library that is loaded globally.
define internal ptr @find(ptr %name) nounwind {
  %dlsym = load volatile ptr, ptr @dlsym.pointer
  %address = call ptr %dlsym(ptr null, ptr %name)
  ret ptr %address
}

; It leaves the host's signal handlers alone, and releases the GIL, since entries come on any thread.
define internal void @start_python() nounwind {
  %is_initialized = call ptr @find(ptr @"Py_IsInitialized")
  %state = call i32 %is_initialized()
  %is_running = icmp ne i32 %state, 0
  br i1 %is_running, label %done, label %start
start:
  %set_program_name = call ptr @find(ptr @"Py_SetProgramName")
  call void %set_program_name(ptr @interpreter)  ; by which Python finds its standard library and its environment
  %initialize = call ptr @find(ptr @"Py_InitializeEx")
  call void %initialize(i32 0)
  %save_thread = call ptr @find(ptr @"PyEval_SaveThread")
  call ptr %save_thread()
  br label %done
done:
  ret void
}

; The script leaves the address of the PJRT_Api in its variable `address`.
define internal void @run_script() nounwind {
  %ensure = call ptr @find(ptr @"PyGILState_Ensure")
  %gil = call i32 %ensure()
  %new_dict = call ptr @find(ptr @"PyDict_New")
  %variables = call ptr %new_dict()
  %run = call ptr @find(ptr @"PyRun_StringFlags")
  %result = call ptr %run(ptr @script, i32 257, ptr %variables, ptr %variables, ptr null)  ; Py_file_input
  %has_run = icmp ne ptr %result, null
  br i1 %has_run, label %read, label %failed
read:
  %get_item = call ptr @find(ptr @"PyDict_GetItemString")
  %number = call ptr %get_item(ptr %variables, ptr @"address")
  %as_pointer = call ptr @find(ptr @"PyLong_AsVoidPtr")
  %api = call ptr %as_pointer(ptr %number)
  store ptr %api, ptr @api
  br label %done
failed:
  %print = call ptr @find(ptr @"PyErr_Print")
  call void %print()
  br label %done
done:
  %release = call ptr @find(ptr @"PyGILState_Release")
  call void %release(i32 %gil)
  ret void
}
