# %% Train an aggregator of one's own on stored features. Run this where wsi-out/ and labels.csv are.
from top_pool import TopPool
from torch.utils.data import DataLoader

import wsi_pipeline

result = wsi_pipeline.train(
    labels="labels.csv", target="label", extractor="colour_encoder:build", aggregator=TopPool, name="notebook"
)
print(result.predictions.head())

# %% Read bags by id, or as a torch Dataset.
bags = wsi_pipeline.open_features("wsi-out", result.features[0].name)
print(sum(len(bag.features) for bag in DataLoader(bags, batch_size=None)), "tiles in", bags)

# %% Ask the model about one bag.
model = wsi_pipeline.load_model(result.runs[0], aggregator=TopPool)
bag = bags[bags.ids[0]]
print(model.predict(*bag))
print("The most attended tile is at", bag.coords[model.attention(*bag).argmax()])
print("The embedding has", len(model.embed(*bag)), "values")
