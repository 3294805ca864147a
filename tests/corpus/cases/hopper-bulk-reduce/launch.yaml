ptx: kernel.ptx
kernel: bulk_reduce
grid: [5, 1, 1]
block: [64, 1, 1]
buffers:
  src: {file: src.npy}
  sums: {file: sums.npy, expect: sums_after.npy}
  half_sums: {file: half_sums.npy, expect: half_sums_after.npy}
  least: {file: least.npy, expect: least_after.npy}
  parity: {file: parity.npy, expect: parity_after.npy}
args:
  - src
  - sums
  - half_sums
  - least
  - parity
