"""What code generation needs to know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

CACHE_LINE_BYTES = 64
AARCH64 = ("aarch64", "arm64")  # how its triples begin


@dataclass(frozen=True)
class Target:
    """The cache sizes and the core count steer only choices that change no bit of a result, such as task counts.

    The order of a sum never depends on them. Their defaults stand for a processor that is not the host.
    """

    triple: str
    cpu: str
    features: frozenset[str]  # LLVM's names for those that are on
    vector_bits: int
    vector_registers: int
    l1_bytes: int = 32 * 1024  # of one core's L1 data cache
    l2_bytes: int = 512 * 1024  # of one core's share of the L2 cache
    cores: int = 16  # that run a kernel's tasks

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.triple.startswith((*AARCH64, "nvptx"))

    @property
    def has_fma_by_lane(self) -> bool:
        """Whether an FMA can multiply a vector by one lane of another."""
        return self.triple.startswith(AARCH64)

    @property
    def fma_units(self) -> int:
        """How many FMAs of a vector a core starts in a cycle. Apple's and Neoverse V cores have four NEON units."""
        return 4 if self.triple.startswith(AARCH64) else 2

    @property
    def has_vectors(self) -> bool:
        return self.lanes(1) > 1

    @property
    def has_f16_conversions(self) -> bool:
        return "f16c" in self.features or self.triple.startswith((*AARCH64, "nvptx"))

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def has_bf16_instructions(self) -> bool:
        """Rounding to bf16, and `add`, `sub`, `mul`, `minimum` and `maximum` on bf16 and f16. Each gives one NaN."""
        return self._compute_capability >= 80

    @property
    def has_ieee_maximum(self) -> bool:
        """Whether a `maximum` in which NaN wins is one instruction."""
        return self._compute_capability >= 80

    @property
    def _compute_capability(self) -> int:
        return int(self.cpu.removeprefix("sm_").rstrip("a")) if self.is_gpu else 0

    @property
    def has_ternary_logic(self) -> bool:
        """Whether `x | (y & z)` on vectors is one instruction."""
        return "avx512vl" in self.features

    @property
    def is_avx2(self) -> bool:
        """Whether a vector is two halves of 128 bits, within which bytes are shuffled, and there are no masks."""
        return "avx2" in self.features and self.vector_bits == 256 and "avx512vl" not in self.features

    @property
    def gains_from_stream_hints(self) -> bool:
        """Whether it pays to prefetch plain streams and to store past the caches, as on Intel's cores.

        On AMD's both cost time: the hardware follows streams well, and the L3 cache is quick.
        """
        return self.triple.startswith("x86_64") and not self.cpu.startswith("znver")

    @property
    def keeps_nan_payloads(self) -> bool:
        """Whether a NaN that arithmetic gives has an operand's payload or none. A GPU's has all bits set."""
        return self.triple.startswith(("x86_64", *AARCH64))

    def lanes(self, itemsize: int) -> int:
        """How many elements of this many bytes fill a vector register."""
        return max(1, self.vector_bits // 8 // itemsize)
