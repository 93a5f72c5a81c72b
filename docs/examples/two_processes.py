"""The demo's model on two CPU processes. For GPUs, change `accelerator` and `devices`, and nothing else."""

import lightning as L
from quickstart import Classifier, load_splits, loader, quieten, with_strip

from explainmetrics.callbacks import SparsenessCallback, TCAVCallback

if __name__ == "__main__":
    quieten()
    L.seed_everything(0)  # every rank must build the same concept examples
    (train, train_labels), (val, val_labels), (pool, _) = load_splits()
    tcav = TCAVCallback("features", {"mark 3": with_strip(pool[:50], 3)}, with_strip(pool[50:100]), targets=range(10))
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        callbacks=[SparsenessCallback(), tcav],
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(),
        loader(with_strip(train, train_labels), train_labels, shuffle=True),
        loader(with_strip(val, val_labels), val_labels),
    )
    if trainer.is_global_zero:
        print(tcav.report)
        print(f"{sum(row.num_samples for row in tcav.report.rows)} of {len(val)} samples were counted.")
