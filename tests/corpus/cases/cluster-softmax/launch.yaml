ptx: kernel.ptx
kernel: cluster_softmax
grid: [8, 3, 1]
block: [64, 1, 1]
buffers:
  src: {file: src.npy}
  out: {shape: [3, 421], dtype: f32, expect: out.npy, rtol: 2.0e-05, atol: 1.0e-10}
  positive: {shape: [3], dtype: i32, expect: positive.npy}
args:
  - src
  - out
  - positive
  - 421
