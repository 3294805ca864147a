ptx: kernel.ptx
kernel: add_tiles
grid: [4, 1, 1]
block: [128, 1, 1]
shared: 2048
buffers:
  src: {file: src.npy}
  total: {file: total.npy, expect: total_after.npy}
args:
  - src
  - {tensor_map: total, box: [16, 32], swizzle: 128}
  - 35
  - 28
  - 28
  - 1
  - 0
  - 0
