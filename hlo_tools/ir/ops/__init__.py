"""Every opcode. Declaring one in the file of its family is all that it takes for it to appear here."""

# ruff: noqa: F403
from hlo_tools.ir.ops.collectives import *
from hlo_tools.ir.ops.contractions import *
from hlo_tools.ir.ops.control import *
from hlo_tools.ir.ops.conversions import *
from hlo_tools.ir.ops.dynamic import *
from hlo_tools.ir.ops.elementwise import *
from hlo_tools.ir.ops.indexed import *
from hlo_tools.ir.ops.movement import *
from hlo_tools.ir.ops.numerical import *
from hlo_tools.ir.ops.random import *
from hlo_tools.ir.ops.reductions import *
from hlo_tools.ir.ops.transfers import *
from hlo_tools.ir.ops.unknown import *
from hlo_tools.ir.ops.values import *
