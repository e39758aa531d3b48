evals:
  image: python:3.15
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  before_script:
    - pip install -r requirements.txt "git+https://github.com/YOUR_ORG/errorbar@REF"
  script:
    - git fetch origin "+refs/heads/$CI_MERGE_REQUEST_TARGET_BRANCH_NAME:refs/remotes/origin/target"
    - errorbar run evals/errorbar.yaml --against git:origin/target --out junit.xml
  artifacts:
    when: always
    paths: [evals/.errorbar/runs/]
    reports:
      junit: junit.xml

# With a team server, each push to the default branch extends the history that merge requests read.
evals-default-branch:
  extends: evals
  rules:
    - if: $TRUSTED_KEY && $CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  resource_group: evals
  script:
    - export ERRORBAR_API_KEY="$TRUSTED_KEY"
    - errorbar run evals/errorbar.yaml --against "git:$CI_COMMIT_BEFORE_SHA" --out junit.xml
