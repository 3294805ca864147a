from tinygrad import Tensor, TinyJit


@TinyJit  # from the third call on, it launches a graph with new arguments
def total(x):
    return (x + 1).contiguous().sum().realize()


print([total(Tensor([n] * 64).realize()).item() for n in range(4)])
