ptx: kernel.ptx
kernel: cluster_relay
grid: [4, 4, 1]
block: [64, 1, 1]
buffers:
  src: {file: src.npy}
  out: {shape: [4, 4, 64], dtype: i32, expect: out.npy}
args:
  - src
  - out
  - 5
