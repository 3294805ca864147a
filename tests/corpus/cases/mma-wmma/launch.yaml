ptx: kernel.ptx
kernel: wmma_products
grid: [1, 1, 1]
block: [32, 1, 1]
shared: 24576
buffers:
  x: {file: x.npy}
  singles: {shape: [4, 256], dtype: f32, expect: singles.npy}
  halves: {shape: [2, 256], dtype: f16, expect: halves.npy}
  integers: {shape: [2, 256], dtype: i32, expect: integers.npy}
  doubles: {shape: [64], dtype: f64, expect: doubles.npy}
args:
  - x
  - singles
  - halves
  - integers
  - doubles
