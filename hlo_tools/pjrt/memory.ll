; The allocator of buffers and of the memory of runs. Touching fresh pages costs more than most kernels, so freed blocks
; are kept in a list for each size class. There are four classes to a power of two.
;
; A thread that finds the lists in use turns to the C library instead. So none waits, not even in a forked child.

@spare = internal global [256 x ptr] zeroinitializer  ; the first word of a spare block points to the next
@spare_lock = internal global i64 0
@spare_bytes = internal global i64 0
@obtained_bytes = internal global i64 0  ; of all blocks, spare or in use
@peak_bytes = internal global i64 0      ; of those in use

define internal i64 @size_class(i64 %bytes) nounwind {
  %padded = call i64 @llvm.umax.i64(i64 %bytes, i64 64)
  %last = sub i64 %padded, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %shift = sub i64 61, %zeros
  %leading = lshr i64 %last, %shift
  %quarter = and i64 %leading, 3
  %first = shl i64 %shift, 2
  %class = or i64 %first, %quarter
  ret i64 %class
}

define internal i64 @class_bytes(i64 %class) nounwind {
  %shift = lshr i64 %class, 2
  %quarter = and i64 %class, 3
  %quarters = add i64 %quarter, 5
  %bytes = shl i64 %quarters, %shift
  ret i64 %bytes
}

; At least so many bytes, aligned to 64, or null.
define internal ptr @block_take(i64 %wanted) nounwind {
entry:
  %class = call i64 @size_class(i64 %wanted)
  %bytes = call i64 @class_bytes(i64 %class)
  %locked = atomicrmw xchg ptr @spare_lock, i64 1 acquire
  %busy = icmp ne i64 %locked, 0
  br i1 %busy, label %obtain, label %look
look:
  %list = getelementptr ptr, ptr @spare, i64 %class
  %block = load ptr, ptr %list
  %none = icmp eq ptr %block, null
  br i1 %none, label %miss, label %reuse
reuse:
  %next = load ptr, ptr %block
  store ptr %next, ptr %list
  %spare = load i64, ptr @spare_bytes
  %spare.less = sub i64 %spare, %bytes
  store i64 %spare.less, ptr @spare_bytes
  store atomic i64 0, ptr @spare_lock release, align 8
  ret ptr %block
miss:
  call void @limit_spares(i64 %bytes)
  store atomic i64 0, ptr @spare_lock release, align 8
  br label %obtain
obtain:
  %new = call ptr @block_obtain(i64 %bytes)
  ret ptr %new
}

; It has the signature of Storage.release, with the size that was asked for as the owner.
define internal void @block_give(ptr %block, i64 %wanted) nounwind {
entry:
  %class = call i64 @size_class(i64 %wanted)
  %bytes = call i64 @class_bytes(i64 %class)
  %locked = atomicrmw xchg ptr @spare_lock, i64 1 acquire
  %busy = icmp ne i64 %locked, 0
  br i1 %busy, label %free, label %look
look:
  %spare = load i64, ptr @spare_bytes
  %spare.more = add i64 %spare, %bytes
  %limit = load i64, ptr @globals->Globals.spare_limit
  %fits = icmp ule i64 %spare.more, %limit
  br i1 %fits, label %keep, label %full
keep:
  %list = getelementptr ptr, ptr @spare, i64 %class
  %next = load ptr, ptr %list
  store ptr %next, ptr %block
  store ptr %block, ptr %list
  store i64 %spare.more, ptr @spare_bytes
  store atomic i64 0, ptr @spare_lock release, align 8
  ret void
full:
  store atomic i64 0, ptr @spare_lock release, align 8
  br label %free
free:
  atomicrmw sub ptr @obtained_bytes, i64 %bytes monotonic
  call void @free(ptr %block)
  ret void
}

define internal ptr @block_obtain(i64 %bytes) nounwind {
entry:
  %block.at = alloca ptr
  %status = call i32 @posix_memalign(ptr %block.at, i64 64, i64 %bytes)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %none, label %count
none:
  ret ptr null
count:
  atomicrmw add ptr @obtained_bytes, i64 %bytes monotonic
  %block = load ptr, ptr %block.at
  %large = icmp uge i64 %bytes, 4194304
  br i1 %large, label %advise, label %done
advise:  ; 14 asks Linux for huge pages. Other systems refuse it, which does no harm.
  %inside = getelementptr i8, ptr %block, i64 65535
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %inside, i64 -65536)
  %length = sub i64 %bytes, 65536
  call i32 @madvise(ptr %start, i64 %length, i32 14)
  br label %done
done:
  ret ptr %block
}

; Before so many more bytes are obtained, with the lock: free all spare blocks if they have come to more than was ever
; in use at once, as they do in a program whose shapes keep changing.
define internal void @limit_spares(i64 %bytes) nounwind {
entry:
  %obtained = load atomic i64, ptr @obtained_bytes monotonic, align 8
  %spare = load i64, ptr @spare_bytes
  %used = sub i64 %obtained, %spare
  %used.soon = add i64 %used, %bytes
  %peak.old = load i64, ptr @peak_bytes
  %peak = call i64 @llvm.umax.i64(i64 %peak.old, i64 %used.soon)
  store i64 %peak, ptr @peak_bytes
  %allowed = call i64 @llvm.umax.i64(i64 %peak, i64 67108864)
  %excess = icmp ugt i64 %spare, %allowed
  br i1 %excess, label %look, label %done
look:
  %class = phi i64 [0, %entry], [%class, %free], [%class.next, %move]
  %list = getelementptr ptr, ptr @spare, i64 %class
  %block = load ptr, ptr %list
  %none = icmp eq ptr %block, null
  br i1 %none, label %move, label %free
free:
  %next = load ptr, ptr %block
  store ptr %next, ptr %list
  call void @free(ptr %block)
  br label %look
move:
  %class.next = add i64 %class, 1
  %more = icmp ult i64 %class.next, 256
  br i1 %more, label %look, label %emptied
emptied:
  store i64 0, ptr @spare_bytes
  atomicrmw sub ptr @obtained_bytes, i64 %spare monotonic
  br label %done
done:
  ret void
}

declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @malloc(i64)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @posix_memalign(ptr, i64, i64)
declare i64 @llvm.ctlz.i64(i64, i1)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
declare i64 @llvm.umax.i64(i64, i64)
