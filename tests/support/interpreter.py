"""Makes Triton's interpreter fast enough for a test suite."""


def patch_language_once_per_launch():
    """The interpreter patches `triton.language` anew at every call of a device function, which
    takes most of its time. Once per module and launch has the same effect."""
    from triton.runtime import interpreter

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
