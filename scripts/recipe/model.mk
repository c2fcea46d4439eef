# The bundled model's recipe; docs/model.md describes it. Run again, it goes on where it was stopped.
DATA ?= ../shared/data
RUN ?= runs/model
# A model file to go on from, in place of the first stage.
START ?= $(RUN)/lidc/model.safetensors
# Clinical scans that nothing learns from, with commas between.
HOLD_OUT ?=
# Overrides for both trainings of the detector, such as train.steps=500.
SET ?=
LUNG_STEPS ?= 8000
LOBE_STEPS ?= 4000

LIDC := $(DATA)/lidc
CLINIC := $(DATA)/clinic
RECIPE := $(BIN)/python scripts/recipe
NO_FISSURES := scan-0006,flt-breast-001-day0,flt-breast-001-day64,petctdx-a0001-soft,lctsc-101,lctsc-103,4d-lung-113

.PHONY: model
model: $(RUN)/model.safetensors

# A run writes its model at each validation, so only the stamp says that it has ended.
$(RUN)/lidc.done: | $(READY)
	$(BIN)/nodulenet train --config configs/starter.yaml data.root=$(LIDC) $(SET) -o $(RUN)/lidc --resume
	touch $@

$(RUN)/lidc/model.safetensors: | $(RUN)/lidc.done ;

$(RUN)/joined.done: $(START) | $(READY)
	$(BIN)/nodulenet predict $(CLINIC)/images --model $(START) --threshold 0.02 --write csv -o $(RUN)/teacher
	rm -rf $(RUN)/joined
	$(RECIPE)/gather.py $(LIDC) $(CLINIC) $(RUN)/joined --teacher $(RUN)/teacher/predictions.csv --hold-out=$(HOLD_OUT)
	touch $@

$(RUN)/detector.done: $(RUN)/joined.done
	$(BIN)/nodulenet train --config configs/bundled.yaml data.root=$(RUN)/joined train.init_from=$(START) $(SET) \
		-o $(RUN)/detector --resume
	touch $@

$(RUN)/lung-labels.done: | $(READY)
	$(RECIPE)/outline_lungs.py $(CLINIC) $(RUN)/lung-labels
	touch $@

$(RUN)/lobe-labels.done: $(RUN)/lung-labels.done
	$(RECIPE)/outline_lobes.py $(LIDC)/images:$(LIDC)/lungs $(CLINIC)/images:$(RUN)/lung-labels -o $(RUN)/lobe-labels \
		--leave-out $(NO_FISSURES)
	touch $@

$(RUN)/with-lungs.safetensors: $(RUN)/detector.done $(RUN)/lung-labels.done
	$(RECIPE)/train_lungs.py $(LIDC)/images:$(LIDC)/lungs $(CLINIC)/images:$(RUN)/lung-labels \
		$(CLINIC)/uncut:$(RUN)/lung-labels --model $(RUN)/detector/model.safetensors --steps $(LUNG_STEPS) -o $@ \
		--hold-out scan-0001,scan-0005,lctsc-101,$(HOLD_OUT)

$(RUN)/model.safetensors: $(RUN)/with-lungs.safetensors $(RUN)/lobe-labels.done
	$(RECIPE)/train_lobes.py $(LIDC)/images:$(RUN)/lobe-labels $(CLINIC)/images:$(RUN)/lobe-labels --model $< \
		--steps $(LOBE_STEPS) -o $@ --hold-out scan-0001,scan-0002,scan-0005,qin-lsc-0003,$(HOLD_OUT)
