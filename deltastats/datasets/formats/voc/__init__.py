"""Pascal VOC: one XML file for each image, with 1-based pixel corners.

    ImageSets/Main/train.txt   a
    JPEGImages/a.jpg
    Annotations/a.xml          <annotation>
                                 <size><width>640</width><height>480</height></size>
                                 <object>
                                   <name>cat</name>
                                   <difficult>0</difficult>
                                   <bndbox>
                                     <xmin>10</xmin><ymin>20</ymin><xmax>90</xmax><ymax>80</ymax>
                                   </bndbox>
                                 </object>
                               </annotation>

`layout` finds the files of a split; `xml_file` parses one; `labels` turns its objects into rows;
`loader_flags` marks what some data loader rejects; `loader_shift` moves the corners as one does.
"""
