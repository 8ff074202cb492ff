"""Makes Triton's interpreter fast enough for a test suite. What a kernel computes is unchanged."""

from dataclasses import replace
from functools import cache
from operator import index


def speed_up_the_interpreter():
    from triton.language import core
    from triton.runtime import interpreter

    _patch_language_once_per_launch(interpreter)
    # It would compute each integer twice, for an assertion that only a debug build makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = replace(builder.options, sanitize_overflow=False)
    slow, cached = interpreter._get_np_dtype, cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (slow if kind.scalar.is_ptr() else cached)(kind.scalar)
    _remember(core.block_type, lambda element, shape: (element.name, *map(index, shape)))
    _remember(core.tensor, lambda handle, type: type.name, instance_attribute="handle")
    _remember_operands(interpreter.interpreter_semantic, core.tensor)


def _patch_language_once_per_launch(interpreter):
    """The interpreter patches `triton.language` anew at every call of a device function. Once per
    module and launch has the same effect."""

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    def run(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    patched, launch = set(), interpreter.InterpretedFunction.run
    interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run = call, run


def _remember_operands(semantic, tensor):
    """Which operands of an operator need no cast or broadcast, and what its numbers become."""

    def operands(*arguments, **options):
        pair = arguments[:2]
        kinds = (x.type.name if isinstance(x, tensor) else (type(x), repr(x)) for x in pair)
        key = *kinds, *arguments[2:], *options.items()
        if (known := numbers.get(key)) is not None:
            return [old if new is None else new for new, old in zip(known, pair, strict=True)]
        made = slow(*arguments, **options)
        if all(new is old for new, old in zip(made, pair, strict=True) if isinstance(old, tensor)):
            numbers[key] = [
                None if new is old else new for new, old in zip(made, pair, strict=True)
            ]
        return made

    numbers, slow = {}, semantic.binary_op_type_checking_impl
    semantic.binary_op_type_checking_impl = operands


def _remember(kind, key_of, instance_attribute=None):
    """Every value's shape is validated and wrapped anew, though a kernel has only a few."""

    def build(self, first, second):
        if (known := built.get(key := key_of(first, second))) is None:
            slow(self, first, second)
            built[key] = dict(vars(self))
        else:
            self.__dict__.update(known)
            if instance_attribute:
                setattr(self, instance_attribute, first)

    built, slow, kind.__init__ = {}, kind.__init__, build
