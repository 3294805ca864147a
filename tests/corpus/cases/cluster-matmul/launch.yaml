ptx: kernel.ptx
kernel: cluster_matmul
grid: [4, 1, 1]
block: [384, 1, 1]
shared: 90160
buffers:
  a: {file: a.npy}
  b: {file: b.npy}
  c: {shape: [200, 136], dtype: f16, expect: c.npy, rtol: 2.0e-03, atol: 2.0e-04}
args:
  - {tensor_map: a, box: [128, 64], swizzle: 128}
  - {tensor_map: b, box: [32, 64], swizzle: 128}
  - {tensor_map: c, box: [64, 64], swizzle: 128}
  - 2
  - 3
  - 4
