"""A call of each operator that enable() takes."""

import torch
from torch.nn import functional as F

aten = torch.ops.aten


def normalise(x, y):
    mean, variance, weight, bias = y[:4, :64].contiguous()
    image = x.reshape(-1, 16, 16, 64).permute(0, 3, 1, 2)
    return aten.native_batch_norm(image, weight, bias, mean, variance.abs(), False, 0.1, 1e-5)


# x is a matrix, and y one of the same shape with gaps between its rows.
CALLS = {
    "add": lambda x, y: (x + y[0], y + 1.001),
    "sub": lambda x, y: (x - y[:, :1], torch.sub(x, y, alpha=0.3)),
    "rsub": lambda x, y: 1.5 - y,
    "mul": lambda x, y: (x * y[0], y * 0.3, x.float() * y),
    "div": lambda x, y: (x / y[0], y / 0.3),
    "neg": lambda x, y: -y,
    "addcmul": lambda x, y: (x.addcmul(y, y[0]), x.addcmul(y, y[0], value=0.3)),
    "copy": lambda x, y: (x.T.contiguous(), y.clone(), y.double(), y.float().half()),
    "where": lambda x, y: (torch.where(y[0] > 0, x, y), torch.where(x > 0, y, 0.3)),
    "masked_fill": lambda x, y: (x.masked_fill(y[0] > 0, -1e4), x.clone().masked_fill_(y > 0, 0.3)),
    "cat": lambda x, y: (torch.cat([x, y], 1), torch.cat([x, y[:, 3:], x], 1)),
    "stack": lambda x, y: (torch.stack([x[:, 1::2], y[:, ::2]], -1), torch.stack([x, y, x], 1)),
    "pad": lambda x, y: F.pad(x, (1, 2, 3, 0), value=0.3),
    "roll": lambda x, y: x.roll((3, -5), (0, 1)),
    "upsample_nearest": lambda x, y: F.interpolate(x.view(2, 8, -1, 256), scale_factor=2),
    "silu": lambda x, y: (F.silu(y), aten.silu_backward(x, y)),
    "gelu": lambda x, y: [
        f(y, approximate=kind)
        for kind in ("none", "tanh")
        for f in (F.gelu, lambda y, **kind: aten.gelu_backward(x, y, **kind))
    ],
    "sigmoid": lambda x, y: (y.sigmoid(), aten.sigmoid_backward(x, y)),
    "tanh": lambda x, y: (y.tanh(), aten.tanh_backward(x, y)),
    "batch_norm": normalise,
    "layer_norm": lambda x, y: aten.native_layer_norm(y, x[0].shape, x[0], x[1], 1e-5),
    "rms_norm": lambda x, y: F.rms_norm(x, x[0].shape, y[0]),
    "group_norm": lambda x, y: F.group_norm(x.view(4, 64, -1), 8, y[0, :64], y[1, :64]),
    "softmax": lambda x, y: y.softmax(-1),
    "log_softmax": lambda x, y: x.log_softmax(-1),
}
