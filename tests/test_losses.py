import inspect
import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import embedgauge
from embedgauge.losses import (
    SelfSupervisedVPCL,
    SupervisedVPCL,
    batch_hard_triplet_loss,
    negative_only_triplet_loss,
)

CASES = json.loads((Path(__file__).parent / "data" / "loss-cases.json").read_text())
NAMES = (
    "batch_hard_triplet_loss",
    "negative_only_triplet_loss",
    "supervised_vpcl_loss",
    "self_supervised_vpcl_loss",
)
each_loss = pytest.mark.parametrize("name", NAMES)


def loss(name, features, labels, k=1, margin=0, margin_type="soft", **vpcl):
    """The loss that the service calls `name`, from the service's options."""
    if name == "supervised_vpcl_loss":
        return SupervisedVPCL(**vpcl)(features, labels)
    if name == "self_supervised_vpcl_loss":
        return SelfSupervisedVPCL(**vpcl)(features)
    function = batch_hard_triplet_loss if name == NAMES[0] else negative_only_triplet_loss
    labels = labels.repeat_interleave(features.shape[1])
    return function(labels, features.flatten(0, 1), k, margin, margin_type)


def batch(rows=6, partitions=2, dimensions=3, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(rows, partitions, dimensions, generator=generator).to(dtype)
    return features, torch.arange(rows) % 3


def assert_agrees(name, found, expected):
    if expected is not None:
        assert abs(found.item() - expected) <= 1e-5 + 1e-5 * abs(expected)
    elif "vpcl" in name:
        assert found.item() == 0
    else:
        assert found is None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_gives_the_values_of_mammoth_and_rllm(case):
    options = dict(case["request"])
    vectors = torch.tensor(options.pop("features", None) or options.pop("embeddings")).float()
    features = vectors.reshape(len(vectors), -1, vectors.shape[-1])
    labels = options.pop("labels")
    if isinstance(labels[0], str):
        labels = [labels.index(label) for label in labels]
    for name in case["expected"].keys() & NAMES:
        found = loss(name, features, torch.tensor(labels), **options)
        assert_agrees(name, found, case["expected"][name])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    labels=st.lists(st.integers(0, 4), min_size=1, max_size=24),
    partitions=st.integers(1, 3),
    scale=st.sampled_from([1e-3, 1, 30]),
    offset=st.sampled_from([0, 100]),
    options=st.fixed_dictionaries(
        {
            "k": st.sampled_from([1, 2, 5, 100]),
            "margin": st.sampled_from([0, 0.5, -1]),
            "margin_type": st.sampled_from(["soft", "hard"]),
            "temperature": st.sampled_from([0.07, 10]),
            "base_temperature": st.sampled_from([0.5, 10]),
            "similarity": st.sampled_from(["dot", "cosine"]),
            "eps": st.sampled_from([0, 1e-12, 0.5]),
        }
    ),
)
def test_agrees_with_the_sweep(labels, partitions, scale, offset, options):
    features = batch(len(labels), partitions, 7, seed=sum(labels))[0] * scale + offset
    scores = embedgauge.score(features, labels, scores=NAMES, device="cpu", **options).scores
    for name in NAMES:
        found = loss(name, features, torch.tensor(labels), **options)
        assert_agrees(name, found, scores[name].value)


@each_loss
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 3, "margin": 1, "margin_type": "hard", "temperature": 0.5, "eps": 0.5},
        {"k": 50, "similarity": "cosine", "temperature": 0.1, "base_temperature": 0.3},
    ],
)
def test_gradcheck(name, options):
    features, labels = batch(dtype=torch.float64)
    inputs = features.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: loss(name, x, labels, **options), inputs)
    assert torch.autograd.gradgradcheck(lambda x: loss(name, x, labels, **options), inputs)


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("options", [{}, {"k": 50, "margin_type": "hard", "similarity": "cosine"}])
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda x: x[[0, 0, 0, 0, 4, 5]], id="duplicates"),
        pytest.param(lambda x: x.index_fill(0, torch.tensor([0, 1]), 0), id="zero vectors"),
        pytest.param(torch.zeros_like, id="all zero"),
        pytest.param(torch.ones_like, id="collapsed"),
        pytest.param(lambda x: x * 1000, id="huge"),
    ],
)
def test_value_and_gradient_stay_finite(name, dtype, options, spoil):
    features, labels = batch(dtype=dtype)
    features = spoil(features).requires_grad_()
    value = loss(name, features, labels, **options)
    value.backward()
    assert value.isfinite()
    assert features.grad.isfinite().all()


@each_loss
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        ("cpu", torch.float16),
        pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
    ],
)
def test_autocast_does_not_change_the_loss(name, device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    inputs, labels = batch(dimensions=64)
    weights = torch.eye(64, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        features = (inputs * 40).to(device) @ weights
        value = loss(name, features, labels)
    value.backward()
    assert (features.dtype, value.dtype) == (dtype, torch.float32)
    assert_agrees(name, value, loss(name, features.cpu().double(), labels).item())
    assert weights.grad.isfinite().all()


@each_loss
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_value_shows_in_the_loss(name, value):
    features, labels = batch()
    features[2, 0, 1] = value
    assert loss(name, features, labels).isnan()


@pytest.mark.parametrize("name", NAMES[2:])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_without_a_positive_the_zero_backpropagates(name, rows):
    features, labels = batch(rows, partitions=1)
    value = loss(name, features.requires_grad_(), labels)
    value.backward()
    assert value == 0
    assert torch.equal(features.grad, torch.zeros_like(features))


@each_loss
def test_no_tensor_is_larger_than_the_square_of_the_batch(name):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    features, labels = batch(50, 2, 64)
    with Watch():
        loss(name, features.requires_grad_(), labels, k=100).backward()
    assert max(sizes) == 100 * 100


def test_signatures_are_those_of_mammoth_and_rllm():
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    required = [(name, inspect.Parameter.empty) for name in ("labels", "embeddings", "k")]
    for function in (batch_hard_triplet_loss, negative_only_triplet_loss):
        assert defaults(function) == [*required, ("margin", 0), ("margin_type", "soft")]
    options = {"temperature": 10, "base_temperature": 10, "similarity": "dot", "eps": 1e-12}
    assert defaults(SupervisedVPCL) == defaults(SelfSupervisedVPCL) == list(options.items())


def test_takes_what_the_originals_take():
    features, labels = batch()
    module = SupervisedVPCL()
    expected = module(features=features, labels=labels)
    assert module(features, labels[:, None].float()) == expected
    module.temperature = 0.1
    assert module(features, labels) == SupervisedVPCL(0.1)(features, labels) != expected
    assert batch_hard_triplet_loss(labels, features[:, 0], k=0) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, y: batch_hard_triplet_loss(y, x, 1),
            r"embeddings must have the shape \(rows, d",
        ),
        (lambda x, y: batch_hard_triplet_loss(y[:2], x[:, 0], 1), "one for each of 6 rows"),
        (lambda x, y: batch_hard_triplet_loss(y, x[:, 0], -1), "k cannot be negative"),
        (lambda x, y: negative_only_triplet_loss(y, x[:, 0], 1, 0, "Soft"), "'soft' or 'hard'"),
        (lambda x, y: SupervisedVPCL()(x[:, 0], y), "features must have the shape"),
        (lambda x, y: SupervisedVPCL(similarity="cos"), "'dot' or 'cosine'"),
        (lambda x, y: SelfSupervisedVPCL(temperature=0), "above 0"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(*batch())
