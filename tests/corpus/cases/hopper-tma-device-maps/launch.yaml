ptx: kernel.ptx
kernel: copy_tiles
grid: [2, 2, 1]
block: [128, 1, 1]
shared: 2056
buffers:
  src: {file: src.npy}
  dst: {shape: [20, 48], dtype: i32, expect: dst.npy}
  scratch: {shape: [1024], dtype: u8}
args:
  - src
  - dst
  - 20
  - 48
  - scratch
  - 0
