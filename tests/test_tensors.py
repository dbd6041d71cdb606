"""PyTorch's tensors and loaders, as they come out of a model."""

import subprocess
import sys

import numpy as np
import pytest

from streampca import IncrementalPCA, InputError, open_source
from tests.reference import assert_agrees, batch_pca, sample

torch = pytest.importorskip("torch")
X = torch.tensor(sample(600, 16), dtype=torch.float32)


@pytest.fixture(params=[("cpu", None), ("cpu", "torch:cpu"), ("cuda", None)], ids=str)
def place(request):
    """Where the tensors are, and the `device` option."""
    if request.param[0] == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    return request.param


def exact(*tensors):
    return batch_pca(torch.cat(tensors).detach().double().cpu().numpy())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_tensor_with_gradients_goes_in_and_a_tensor_comes_out(place, dtype):
    x = X.to(place[0], dtype).requires_grad_() * 1
    stream = IncrementalPCA(3, device=place[1])
    for batch in x.split(70):
        stream.partial_fit(batch)
    for pca in (stream, IncrementalPCA(3, device=place[1]).fit(x)):
        assert_agrees(pca, reference := exact(x), np.float32)
        scores = pca.transform(x)
        assert (scores.device, scores.dtype, scores.requires_grad) == (
            x.device,
            torch.float32,
            False,
        )
        np.testing.assert_allclose(scores.cpu(), reference.z @ pca.components_.T, atol=1e-4)
        for result in (
            pca.inverse_transform(scores),
            pca.reconstruction_error(x),
            pca.transform(x[:0]),
        ):
            assert isinstance(result, torch.Tensor) and result.device == x.device


def test_loaders_of_pairs_and_of_dicts(place):
    x, data = X.to(place[0]), torch.utils.data
    pairs = data.DataLoader(data.TensorDataset(x, x + 1), batch_size=64)
    alone = data.DataLoader(data.TensorDataset(x), batch_size=64)
    dicts = data.DataLoader([{"x": row, "y": row * 2, "name": "a"} for row in x], batch_size=64)
    for loader in (
        pairs,
        list(pairs),
        alone,
        open_source(list(dicts), "x"),
        open_source(dicts, "x"),
    ):
        pca = IncrementalPCA(3, device=place[1])
        scores = pca.fit_transform(loader)
        assert_agrees(pca, exact(x), np.float32)
        torch.testing.assert_close(scores, pca.transform(x))
    torch.testing.assert_close(pca.transform(dicts), scores)
    with pytest.raises(InputError, match="Choose one of 'x', 'y'"):
        IncrementalPCA(3).fit(dicts)


def test_tokens_of_differing_lengths_with_a_mask_of_padding(place):
    batches, real = [], []
    for hidden in (X[:240].reshape(8, 30, 16), X[240:].reshape(4, 90, 16)):
        mask = torch.arange(hidden.shape[1]) < 10 + 3 * torch.arange(len(hidden))[:, None]
        real.append(hidden[mask])
        hidden = hidden.masked_fill(~mask[..., None], torch.nan)
        batches.append({"hidden": hidden.to(place[0]), "mask": mask.long().to(place[0])})
    pca = IncrementalPCA(3, sample_axes=(0, 1), device=place[1])
    for batch in batches:
        pca.partial_fit(batch["hidden"], sample_weight=batch["mask"])
    assert_agrees(pca, exact(*real), np.float32)
    assert pca.transform(batches[0]["hidden"]).shape == (8, 30, 3)
    pca.fit(open_source(iter(batches), "hidden"), sample_weight="mask")
    assert_agrees(pca, exact(*real), np.float32)


def test_a_hook_changes_neither_the_model_nor_its_settings(place):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 300), torch.nn.ReLU(inplace=True), torch.nn.Linear(300, 1)]
    model, pca, seen = (
        torch.nn.Sequential(*layers).to(place[0]),
        IncrementalPCA(3, device=place[1]),
        [],
    )

    def hook(module, inputs, output):
        pca.partial_fit(output)
        seen.append(output.detach().clone())

    def gradient():
        model.zero_grad()
        for batch in X.to(place[0]).split(50):
            with torch.autocast(place[0], torch.bfloat16):
                loss = model(batch).sum()
            loss.backward()
        return layers[0].weight.grad.clone()

    before, threads = torch.get_float32_matmul_precision(), torch.get_num_threads()
    torch.set_float32_matmul_precision("medium")
    try:
        without = gradient()
        layers[0].register_forward_hook(hook)
        assert torch.equal(gradient(), without)
        with torch.inference_mode():
            model(X.to(place[0]))
        with torch.autocast(place[0], torch.bfloat16):
            assert_agrees(pca, exact(*seen), np.float32)
            assert pca.transform(seen[0]).dtype == torch.float32
        assert (
            torch.get_float32_matmul_precision() == "medium" and torch.get_num_threads() == threads
        )
    finally:
        torch.set_float32_matmul_precision(before)


def test_tensors_that_cannot_be_used_are_refused():
    for tensor, words in (
        (X.to_sparse(), "sparse"),
        (X.to(torch.complex64), "Complex"),
        (X.to("meta"), "no values"),
        ([X, X + 1], "inputs and targets"),
        ([X[0], X[1, :5]], "differ in shape"),
        (torch.utils.data.TensorDataset(X, X), "DataLoader"),
        (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, X), None), "Reshape"),
    ):
        with pytest.raises(InputError, match=words):
            IncrementalPCA(2).fit(tensor)


def test_a_code_that_bfloat16_rounds_does_not_pass_for_a_value():
    x = X.clone()
    x[::6, 2] = -9999
    with pytest.raises(InputError, match="as -9984"):
        IncrementalPCA(2, missing="mean", missing_values=-9999).fit(x.bfloat16())
    joint = open_source({"a": X, "b": x.bfloat16()}, ["a", "b"])
    with pytest.raises(InputError, match="as -9984"):
        IncrementalPCA(2, missing="mean", missing_values=-9999).fit(joint)
    pca = IncrementalPCA(2, missing="mean", missing_values=[-9999, -9984]).fit(x.bfloat16())
    assert pca.missing_share_ == pytest.approx(1 / 6 / 16)


def test_one_mask_for_all_of_a_loaders_tokens():
    hidden, mask = X.reshape(20, 30, 16), torch.arange(30) < torch.arange(10, 30)[:, None]
    loader = torch.utils.data.DataLoader(hidden, 6)
    pca = IncrementalPCA(3, sample_axes=(0, 1)).fit(loader, sample_weight=mask)
    assert_agrees(pca, exact(hidden[mask]), np.float32)


def test_torch_is_imported_only_when_needed():
    script = (
        "import sys, numpy, streampca; "
        "streampca.IncrementalPCA(1, device='cpu').fit_transform(numpy.eye(3)); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
