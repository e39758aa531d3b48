env: {TONE: warm}
providers: [echo]
prompts:
  - "{{ name | capitalize }} ({{ age }}, {{ member }}) likes {{ likes | join(' & ') }}; {{ env.TONE }}"
  - "{% for like in likes %}{{ loop.index }}. {{ like }}\n{% endfor %}{% if member %}in{% else %}out{% endif %}"
  - "Data: {{ home | dump }} {{ name | dump }} {{ home.city | lower }} {{ nickname | default('none') }}"
  - "{% raw %}{{ kept }}{% endraw %} {{ likes | length }} {{ name | replace('a', 'o') }} {{ price }}"
defaultTest:
  options: {disableVarExpansion: true, suffix: " Thanks."}
  assert: [{type: icontains-any, value: [tea, oslo]}]
tests:
  - vars: {name: 'anna <"A">', age: 30, member: true, likes: [tea, jam], home: {city: Oslo, zip: 150}, price: 2.50}
  - vars: {name: bo, age: 0, member: False, likes: [fika], home: {city: Åre}, nickname: B, price: 3.0}
