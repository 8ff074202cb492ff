"""What all ops share: argument checks, autograd, and registration with the compilers."""
