op: permute
cases:
  - {name: seq-heads-swap, shape: [65536, 32, 128], axes: [1, 0, 2], dtype: [bf16, f32]}
  - {name: split-heads, shape: [32, 4096, 32, 64], axes: [0, 2, 1, 3], dtype: f16}
  - {name: imagenet-nchw-to-nhwc, shape: [4096, 3, 224, 224], axes: [0, 2, 3, 1], dtype: [u8, f16]}
  - {name: video-nhwc-to-nchw, shape: [96, 1080, 1920, 3], axes: [0, 3, 1, 2], dtype: u8}
  - {name: resnet50-nchw-to-nhwc, shape: [512, 256, 56, 56], axes: [0, 2, 3, 1], dtype: f16}
  - {name: vit-patchify, shape: [1024, 3, 14, 16, 14, 16], axes: [0, 2, 4, 1, 3, 5], dtype: f32}
  - {name: pixel-shuffle, shape: [32, 64, 2, 2, 256, 256], axes: [0, 1, 4, 2, 5, 3], dtype: f16}
  - {name: tensor-network, shape: [23, 23, 23, 23, 23, 23], axes: [5, 2, 0, 4, 1, 3], dtype: f64}
  - {name: odd-rows, shape: [1024, 512, 781], axes: [1, 0, 2], dtype: [u8, f16]}
  - {name: inception-to-nhwc, shape: [2048, 3, 299, 299], axes: [0, 2, 3, 1], dtype: [u8, f16]}
