"""Small PyTorch modules of many kinds. Each takes one float tensor; a size is a number, or a range if it is open."""

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn


class Lambda(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


BATCH, TIME, HEIGHT, WIDTH = (2, 1, 3), (37, 20, 64), (24, 32, 16), (32, 16, 40)
IMAGE, AUDIO, FRAMES = (BATCH, 8, HEIGHT, WIDTH), (BATCH, 8, TIME), (BATCH, TIME, 16)


def unet(x, down, middle, up, out):
    skip = F.relu(down(x))
    low = up(middle(F.max_pool2d(skip, 2)))
    rows, columns = skip.shape[2] - low.shape[2], skip.shape[3] - low.shape[3]
    return out(torch.cat([skip, F.pad(low, [columns // 2, columns - columns // 2, 0, rows])], 1))


def squeeze_excite(x, expand, depthwise, reduce, restore, project):
    y = F.hardswish(depthwise(F.relu6(expand(x))))
    return x + project(y * F.hardsigmoid(restore(F.silu(reduce(F.adaptive_avg_pool2d(y, 1))))))


def shuffle_block(x, branch):
    left, right = x.chunk(2, 1)
    y = torch.cat([left, branch(right)], 1)
    batch, channels, height, width = y.shape
    return y.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)


def convnext(x, depthwise, norm, wide, narrow):
    return x + narrow(F.gelu(wide(norm(depthwise(x).permute(0, 2, 3, 1))))).permute(0, 3, 1, 2)


def pyramid(x, a, b):
    low = b(x)
    return a(x) + F.interpolate(low, size=x.shape[2:], mode="bilinear", align_corners=False)


def detection_head(x, conv):
    y = conv(x)
    batch, _, height, width = y.shape
    y = y.view(batch, 3, 6, height, width).permute(0, 1, 3, 4, 2).sigmoid()
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    centres, extents, scores = y.split(2, -1)
    boxes = torch.cat([centres * 2 + torch.stack([columns, rows], 2), (extents * 2) ** 2, scores], -1)
    return boxes.reshape(batch, -1, 6)


def focus_and_pools(x, conv):
    y = conv(torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1))
    return torch.cat([y, F.max_pool2d(y, 5, 1, 2), F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)], 1)


def window_attention(x, qkv):
    batch, channels, height, width = x.shape
    y = torch.roll(x.permute(0, 2, 3, 1), (-2, -2), (1, 2)).reshape(batch, height // 4, 4, width // 4, 4, channels)
    q, k, v = qkv(y.permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, channels)).chunk(3, -1)
    y = ((q @ k.transpose(1, 2)).softmax(-1) @ v).reshape(batch, height // 4, width // 4, 4, 4, channels)
    return y.permute(0, 5, 1, 3, 2, 4).reshape(batch, channels, height, width)


def patches_with_class_token(x, embed, layer):
    y = embed(x).flatten(2).transpose(1, 2)
    return layer(torch.cat([embed.bias.expand(x.shape[0], 1, -1), y], 1))[:, 0]


def rotary_causal_attention(x, qkv):
    batch, length, _ = x.shape
    q, k, v = qkv(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
    angles = torch.outer(torch.arange(length).float(), 0.5 ** torch.arange(4.0)).repeat(1, 2)
    q, k = (t * angles.cos() + torch.cat([-t[..., 4:], t[..., :4]], -1) * angles.sin() for t in (q, k))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def relative_shift(x):
    scores = torch.einsum("btc,bsc->bts", x, x)
    batch, length, _ = scores.shape
    shifted = F.pad(scores, [1, 0]).view(batch, length + 1, length)[:, 1:]
    return shifted.masked_fill(torch.ones(length, length).triu(1) > 0, -1e4).log_softmax(-1)


def wavenet(x, dilated, residual):
    a, b = dilated(F.pad(x, [8, 0])).chunk(2, 1)
    return x + residual(a.tanh() * b.sigmoid())


def tasnet(x, encode, norm, activate, mask, decode):
    y = encode(x)
    return decode(y * mask(activate(norm(y))).sigmoid())[..., : x.shape[-1]]


def statistics_pooling(x, attend):
    weights = attend(x).softmax(2)
    mean = (weights * x).sum(2)
    return F.normalize(torch.cat([mean, x.std(2), x.amax(2), x.logsumexp(2)], 1))


def log_spectrum(x):
    spectrum = torch.stft(x[:, 0], 16, 4, window=torch.hann_window(16), return_complex=False)
    return spectrum.pow(2).sum(-1).clamp(min=1e-3).log10()


def assign_to_slices(x):
    y = x.clone()
    y[:, 1::2] = y[:, ::2].cos()
    y[:, 0, 3:-2] += 1
    return y


def warp(x, flow):
    return F.grid_sample(x, flow(x).tanh().permute(0, 2, 3, 1), align_corners=False)


def quantise(x, codebook):
    codes = (x[:, :, None] - codebook.weight).square().sum(-1).argmin(-1)
    return codebook(codes)


def best_frames(x):
    scores, order = x.mean(-1).topk(5)
    return x.gather(1, order[..., None].expand(-1, -1, 16)) * scores.cumsum(1).flip(1)[..., None]


def _last(x, layer):
    return layer(x)[0]


def _encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)


def modules():
    """By name: the module and its input's sizes."""
    c1, c2, seq = nn.Conv1d, nn.Conv2d, nn.Sequential
    return {
        "unet": (
            Lambda(unet, c2(8, 12, 3, 1, 1), c2(12, 12, 3, 1, 1), nn.ConvTranspose2d(12, 6, 2, 2), c2(18, 2, 1)),
            IMAGE,
        ),
        "squeeze_excite": (
            Lambda(
                squeeze_excite, c2(8, 24, 1), c2(24, 24, 5, 1, 2, groups=24), c2(24, 6, 1), c2(6, 24, 1), c2(24, 8, 1)
            ),
            IMAGE,
        ),
        "shuffle": (Lambda(shuffle_block, seq(c2(4, 4, 3, 1, 1, groups=2), nn.BatchNorm2d(4), nn.Mish())), IMAGE),
        "convnext": (
            Lambda(convnext, c2(8, 8, 7, 1, 3, groups=8), nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)),
            IMAGE,
        ),
        "pyramid": (Lambda(pyramid, c2(8, 4, 3, 1, "same", 2), c2(8, 4, 3, 2, 1)), IMAGE),
        "style_transfer": (
            seq(
                nn.ReflectionPad2d(2),
                c2(8, 16, 5, 2),
                nn.InstanceNorm2d(16, affine=True),
                nn.ELU(),
                nn.Upsample(None, 2),
            ),
            IMAGE,
        ),
        "super_resolution": (
            seq(
                c2(8, 12, 3, 1, 1, padding_mode="replicate"),
                nn.PReLU(12),
                nn.PixelShuffle(2),
                nn.Upsample(None, 1.5, "bicubic"),
            ),
            IMAGE,
        ),
        "classifier": (
            seq(
                c2(8, 16, 3, 2),
                nn.LocalResponseNorm(3),
                nn.MaxPool2d(3, 2, ceil_mode=True),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
                nn.Linear(16, 5),
                nn.Softmax(1),
            ),
            IMAGE,
        ),
        "diffusion": (
            seq(nn.PixelUnshuffle(2), nn.GroupNorm(4, 32), nn.SiLU(), c2(32, 8, 3, 1, 1, padding_mode="circular")),
            IMAGE,
        ),
        "detection": (Lambda(detection_head, c2(8, 18, 1)), IMAGE),
        "focus": (Lambda(focus_and_pools, c2(32, 8, 3)), IMAGE),
        "windows": (Lambda(window_attention, nn.Linear(8, 24)), IMAGE),
        "patches": (Lambda(patches_with_class_token, c2(8, 16, 4, 4), _encoder_layer()), IMAGE),
        "unfold": (seq(nn.Unfold(3, padding=1, stride=2), c1(72, 4, 1)), IMAGE),
        "warp": (Lambda(warp, c2(8, 2, 3, 1, 1)), IMAGE),
        "video": (
            seq(
                nn.Conv3d(2, 8, 3, (1, 2, 2), 1),
                nn.BatchNorm3d(8),
                nn.AvgPool3d(2),
                nn.ConvTranspose3d(8, 2, 3, 2, 1, 1),
            ),
            (BATCH, 2, 4, HEIGHT, WIDTH),
        ),
        "wavenet": (Lambda(wavenet, c1(8, 16, 3, dilation=4), c1(8, 8, 1)), AUDIO),
        "tasnet": (
            Lambda(
                tasnet,
                c1(8, 16, 4, 2, 2),
                nn.GroupNorm(1, 16),
                nn.PReLU(),
                c1(16, 16, 1),
                nn.ConvTranspose1d(16, 1, 4, 2),
            ),
            AUDIO,
        ),
        "conformer": (
            seq(c1(8, 16, 1), nn.GLU(1), c1(8, 8, 15, 1, 7, groups=8), nn.BatchNorm1d(8), nn.Softplus()),
            AUDIO,
        ),
        "statistics": (Lambda(statistics_pooling, c1(8, 8, 1)), AUDIO),
        "spectrum": (Lambda(log_spectrum), AUDIO),
        "assignment": (Lambda(assign_to_slices), AUDIO),
        "mask": (Lambda(lambda x: x[x[:, 0, 0] > -9][:, :, ::3][x[:, :, ::3] > 0.5]), AUDIO),
        "repeat": (Lambda(lambda x: x.repeat_interleave(2, -1).tile(1, 2, 1).narrow(1, 3, 6).tril()), AUDIO),
        "lstm": (Lambda(_last, nn.LSTM(16, 12, 2, batch_first=True, bidirectional=True)), FRAMES),
        "gru": (Lambda(_last, nn.GRU(16, 12, batch_first=True)), FRAMES),
        "rotary": (Lambda(rotary_causal_attention, nn.Linear(16, 48)), FRAMES),
        "relative_shift": (Lambda(relative_shift), FRAMES),
        "quantise": (Lambda(quantise, nn.Embedding(10, 16)), FRAMES),
        "best_frames": (Lambda(best_frames), FRAMES),
    }
