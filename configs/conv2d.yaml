op: conv2d
dtype: f16
cases:
  - {name: resnet50-stem, shape: [256, 224, 224, 3], filter: [7, 7, 64], stride: 2, padding: 3}
  - {name: resnet50-3x3, shape: [256, 28, 28, 128], filter: [3, 3, 128], padding: 1, dtype: [f16, f32]}
  - {name: resnet50-3x3-relu, shape: [256, 28, 28, 128], filter: [3, 3, 128], padding: 1, bias: true, activation: relu}
  - {name: resnet50-1x1, shape: [256, 14, 14, 1024], filter: [1, 1, 256]}
  - {name: vit-b-patches, shape: [256, 224, 224, 3], filter: [16, 16, 768], stride: 16, bias: true}
  - {name: sd-unet, shape: [16, 64, 64, 320], filter: [3, 3, 320], padding: 1}
  - {name: sd-vae-downsample, shape: [16, 256, 256, 256], filter: [3, 3, 256], stride: 2, padding: [0, 1, 0, 1], bias: true}
  - {name: deeplab-atrous, shape: [16, 65, 65, 2048], filter: [3, 3, 256], padding: 12, dilation: 12}
  - {name: resnext-grouped, shape: [256, 14, 14, 512], filter: [3, 3, 512], padding: 1, groups: 32}
  - {name: mobilenet-depthwise, shape: [512, 56, 56, 144], filter: [3, 3, 144], padding: 1, groups: 144, dtype: [f16, f32]}
  - {name: efficientnet-depthwise, shape: [512, 28, 28, 240], filter: [5, 5, 240], padding: 2, groups: 240, bias: true, activation: silu}
  - {name: convnext-depthwise, shape: [256, 56, 56, 96], filter: [7, 7, 96], padding: 3, groups: 96}
  - {name: max-pool, shape: [512, 112, 112, 64], filter: [3, 3, 64], stride: 2, padding: 1, groups: 64, semiring: max-plus}
