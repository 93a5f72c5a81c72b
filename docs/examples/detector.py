"""An adapter that follows one box of an object detector, run on DETR. It needs timm and scikit-image."""

import torch

import explainmetrics as em


class FollowBox(em.Adapter):
    """Gives the class logits of the box that the detector is most sure of in the intact image."""

    is_classifier = True

    def hold(self, batch, model):
        return batch.holding(self.surest_box(model.outputs(batch.inputs)))

    def __call__(self, model, inputs, held=None):
        outputs = self.call_model(model, inputs)
        box = self.surest_box(outputs) if held is None else held
        # In a changed image another query may take the object over, so the box is followed, and not its index.
        nearest = (outputs.pred_boxes - box[:, None]).abs().sum(2).argmin(1)
        return outputs.logits[torch.arange(len(nearest)), nearest]

    @staticmethod
    def surest_box(outputs):
        confidence = outputs.logits.softmax(2)[..., :-1].amax(2)  # the last class is "no object"
        return outputs.pred_boxes[torch.arange(len(confidence)), confidence.argmax(1)]


def main():
    from skimage import data
    from transformers import AutoImageProcessor, DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size={"height": 384, "width": 384})
    photos = [data.astronaut(), data.coffee(), data.chelsea()]
    images = processor(photos, return_tensors="pt")["pixel_values"]

    metrics = {"deletion": em.Deletion(steps=4, segments=32), "upside down": em.EditEffect(lambda x: x.flip(2))}
    print(em.evaluate(model, images, metrics, ["saliency", "grad_cam"], forward=FollowBox(), target="prediction"))


if __name__ == "__main__":
    main()
