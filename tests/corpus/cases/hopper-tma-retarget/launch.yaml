ptx: kernel.ptx
kernel: retarget
grid: [3, 1, 1]
block: [256, 1, 1]
buffers:
  model: {file: model.npy}
  other: {file: other.npy}
  maps: {shape: [3, 128], dtype: u8}
  dst: {shape: [3, 4, 16], dtype: i32, expect: dst.npy}
args:
  - {tensor_map: model, box: [4, 16], swizzle: 0}
  - other
  - maps
  - dst
