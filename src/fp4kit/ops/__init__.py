"""The operations: validate once, choose a back end, register with torch."""

from fp4kit.formats import hooks
from fp4kit.ops.quantize import dequantize, prepare

hooks.dequantize = dequantize
hooks.prepare = prepare
