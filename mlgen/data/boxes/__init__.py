"""Annotation files: COCO, YOLO, Pascal VOC, LabelMe, CVAT and CSV."""
