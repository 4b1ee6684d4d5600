"""Check two batches of embeddings for drift with `two_sample_test`, and find the rows that moved with `witness`.

Both batches are MNIST digits, like the reference. In the second, some of the images lie on their side.
"""

import argparse
from pathlib import Path

import torch
from digits import DEVICE, OUT, mnist, save
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from torch import Tensor
from tqdm import tqdm

from mmd_cuda import Gaussian, two_sample_test, witness


def plot(images: Tensor, scores: Tensor, moved: Tensor) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    histogram, gallery = figure.subplots(1, 2, width_ratios=(3, 2))
    histogram.hist([scores[moved].cpu(), scores[~moved].cpu()], 40, stacked=True, color=("C1", "C0"))
    histogram.legend(["turned", "upright"])
    histogram.set(title="The witness on the drifted batch", xlabel="more like the reference  <->  more like the batch")
    framed = torch.nn.functional.pad(images[scores.topk(36).indices].view(6, 6, 8, 8), (1, 1, 1, 1))
    gallery.imshow(framed.transpose(1, 2).reshape(60, 60).tolist(), cmap="gray_r")
    gallery.set(title="The rows with the highest witness", xticks=[], yticks=[])
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1400, help="of the reference and of each batch, up to 1,500")
    parser.add_argument("--turned", type=float, default=0.1, help="the share of the second batch that drifts")
    parser.add_argument("--picture", type=Path, default=OUT / "drift.png")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    images = mnist(DEVICE).images
    images = images[torch.randperm(len(images))]
    reference, fresh, drifted = images[: 3 * args.rows].split(args.rows)
    moved = torch.arange(args.rows, device=DEVICE) < round(args.rows * args.turned)
    drifted = torch.where(moved[:, None], drifted.view(-1, 8, 8).rot90(1, (1, 2)).flatten(1), drifted)

    # Any encoder serves, if it was fitted on other rows than those it is to test.
    encoder = PCA(32, random_state=0).fit(images[3 * args.rows :].cpu().numpy())
    x, *batches = (torch.tensor(encoder.transform(z.cpu().numpy()), device=DEVICE) for z in (reference, fresh, drifted))

    pvalues = [two_sample_test(x, batch).pvalue.item() for batch in tqdm(batches, desc="testing")]
    for name, pvalue in zip(("Fresh", "Drifted"), pvalues, strict=True):
        print(f"{name} batch: p = {pvalue:.3f}, {'drift' if pvalue <= 0.05 else 'no sign of drift'}.")

    # A narrow kernel makes the witness local: it is high where the batch has rows and the reference has few.
    scores = witness(batches[1], x, at=batches[1], kernel=Gaussian("median", scales=(1 / 4,)))
    suspects = scores.topk(int(moved.sum())).indices
    print(f"Of the {len(suspects)} rows with the highest witness, {moved[suspects].float().mean():.0%} were turned.")
    save(plot(drifted, scores, moved), args.picture)


if __name__ == "__main__":
    main()
