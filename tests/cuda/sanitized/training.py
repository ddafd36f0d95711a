"""Compare fp16 training with loss scaling on the emulated kernels to fp32 training on the reference backend."""

import pytest
import torch

import aggnn
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from tests.ops.cases import make_cooccurrence, make_offsets

CLASS_COUNT, HIDDEN_SIZE, LABEL_COUNT = 6, 16, 4


def train_encoder(backend, use_fp16, sizes, scale, update_count, settings):
    """Return the loss before each of `update_count` updates, and the number of steps that the scaler skipped."""
    torch.manual_seed(0)
    encoder = aggnn.GraphEncoder(make_cooccurrence(CLASS_COUNT), HIDDEN_SIZE, **settings)
    features = scale * torch.randn(sum(sizes), HIDDEN_SIZE)
    labels = features[:, :LABEL_COUNT].argmax(1)
    # With large features, a high learning rate is unstable even in fp32: rounding them changes the loss by 1%.
    optimizer = torch.optim.Adam(encoder.parameters(), lr=0.03 / scale**0.5)
    # init_scale makes the first gradients overflow. The scaler must detect that, and no state may be corrupted.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-8, enabled=use_fp16)
    losses, skip_count = [], 0
    with force_backend(backend):
        while len(losses) < update_count and skip_count < 3:
            with torch.autocast("cpu", torch.float16, enabled=use_fp16):
                embedding, _ = encoder(features, make_offsets(sizes), max(sizes))
                loss = torch.nn.functional.cross_entropy(10 * embedding[:, :LABEL_COUNT], labels)
            assert loss.isfinite()
            previous_scale = scaler.get_scale()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() < previous_scale:
                skip_count += 1
            else:
                losses.append(loss.item())
    return torch.tensor(losses), skip_count


@pytest.mark.parametrize(
    "sizes, scale, update_count, settings",
    [((9, 1, 14), 1, 16, {"rank": 4}), ((256,), 100, 6, {"attention": "slot"})],
    ids=["small images, pairwise, rank 4", "256 nodes, large features, slot, full"],
)
def test_fp16_loss_curve_matches_fp32(make_backend, sizes, scale, update_count, settings):
    """Only the encoder has parameters, so the decrease of the loss is entirely due to the kernels' gradients."""
    expected, _ = train_encoder(REFERENCE, False, sizes, scale, update_count, settings)
    losses, skip_count = train_encoder(make_backend(architecture=75), True, sizes, scale, update_count, settings)
    decrease = float(expected[0] - expected[-1])
    assert skip_count >= 1
    assert decrease > 0.1 * expected[0]
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.01 * decrease)
