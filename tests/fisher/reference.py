"""The Fisher matrix from its definition, in float64, sharing no code with the library."""

import copy

import pytest
import torch


def logits(model, inputs):
    return model(**inputs).logits if isinstance(inputs, dict) else model(inputs)


def output_fisher(outputs, likelihood, targets=None):
    """The Fisher of one sample's outputs: the Hessian of its loss, or its gradient's outer square."""
    outputs = outputs.detach()

    def loss(z, y):
        if likelihood == "categorical":
            return torch.nn.functional.cross_entropy(z.reshape(-1, z.shape[-1]), y.flatten(), reduction="sum")
        if likelihood == "bernoulli":
            return torch.nn.functional.binary_cross_entropy_with_logits(z, y, reduction="sum")
        return (z - y).square().sum() / 2

    if targets is not None:
        gradient = torch.autograd.functional.jacobian(lambda z: loss(z, targets), outputs).flatten()
        return gradient.outer(gradient)
    any_targets = outputs.argmax(-1) if likelihood == "categorical" else torch.zeros_like(outputs)
    hessian = torch.autograd.functional.hessian(lambda z: loss(z, any_targets), outputs)
    return hessian.reshape(outputs.numel(), -1)


def dense_fisher(model, samples, likelihood="categorical", targets=None):
    """The matrix, and the layer of each row. `samples` is a tensor or a list of one-sample batches."""
    model = copy.deepcopy(model).double().eval()
    if isinstance(samples, torch.Tensor):
        samples = (samples.double() if samples.is_floating_point() else samples).split(1)
    fisher = 0
    for index, sample in enumerate(samples):
        own_targets = None if targets is None else targets[index][None]
        matrix, layers = joint_fisher(model, logits(model, sample), likelihood, own_targets)
        fisher = fisher + matrix
    return fisher / len(samples), layers


def joint_fisher(model, outputs, likelihood="categorical", targets=None):
    """The same from the outputs of one pass, in which the samples may have affected each other."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = [
        torch.autograd.grad(output, list(named.values()), retain_graph=True, materialize_grads=True)
        for output in outputs.flatten()
    ]
    jacobian = torch.stack([torch.cat([part.to_dense().flatten() for part in row]) for row in rows])
    layers = [name.rpartition(".")[0] for name, p in named.items() for _ in range(p.numel())]
    return jacobian.T @ output_fisher(outputs, likelihood, targets) @ jacobian / len(outputs), layers


def norms(matrix):
    top = torch.linalg.eigvalsh(matrix)[-1]
    return {"trace": matrix.trace(), "frobenius_norm": matrix.norm(), "spectral_norm": top}


def expected_results(matrix, layers, structure):
    """What the metric should report with per_layer=True."""
    matrix = matrix if structure == "full" else matrix.diag().diag()
    results = norms(matrix)
    for layer in set(layers):
        rows = torch.tensor([name == layer for name in layers])
        results |= {f"{key}/{layer}": value for key, value in norms(matrix[rows][:, rows]).items()}
    return {key: value for key, value in results.items() if structure != "trace" or key.startswith("trace")}


def assert_same(actual, expected, rel=1e-9):
    as_floats = [{key: float(value) for key, value in results.items()} for results in (actual, expected)]
    assert as_floats[0] == pytest.approx(as_floats[1], rel=rel, abs=1e-20)
