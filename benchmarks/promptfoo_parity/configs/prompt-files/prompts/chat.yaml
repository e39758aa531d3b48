- role: user
  content: Hi
- role: assistant
  content: Hello
- role: user
  content: "More on {{topic}}"
