name: dpyseg
display_name: dpyseg
categories: [Segmentation, Annotation]
contributions:
  commands:
    - id: dpyseg.panel
      title: Segment an image, or select an object in it
      python_name: dpyseg.api.napari_plugin.panel:Panel
  widgets:
    - command: dpyseg.panel
      display_name: Segment and select
