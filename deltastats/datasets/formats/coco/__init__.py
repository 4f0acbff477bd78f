"""COCO JSON, of which these keys are read:

{"images": [{"id": 1, "file_name": "a.jpg", "width": 640, "height": 480}],
 "annotations": [{"id": 1, "image_id": 1, "category_id": 3, "bbox": [10, 20, 100, 200]}],
 "categories": [{"id": 3, "name": "cat"}]}

The reader takes what a value means, and sets a `CocoFlag` if it is written in a nonstandard form.
The diagnostics know how each framework's data loader treats each flag.
"""
